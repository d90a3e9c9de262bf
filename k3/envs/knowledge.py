"""General: answer from memory. A harder question needs several facts, and every one right."""

from http import HTTPStatus
from random import Random

from k3.envs.answers import Question
from k3.envs.env import Content
from k3.envs.facts import COUNTRIES, ELEMENTS, STATES
from k3.envs.problems import read_questions

FACTS = (1, 2, 5)
"""The numbers that a question of each level asks for."""

# Python 3.13 renamed the others, and a problem must not depend on the interpreter.
_STATUSES = [HTTPStatus(n) for n in (*range(200, 209), *range(400, 413), *range(500, 509))]


def number(rng: Random, indirect: bool) -> tuple[str, int, str]:
    """A phrase, the number that it means, and why."""
    kind = rng.choices(("element", "state", "country", "status"), (3, 2, 3, 1))[0]
    if kind == "element":
        value = rng.randint(1, len(ELEMENTS))
        symbol, name = ELEMENTS[value - 1]
        subject = f"the element with the symbol {symbol}" if indirect else name
        return f"the atomic number of {subject}", value, f"{symbol}, {name}, is element {value}."
    if kind == "state":
        value = rng.randint(1, len(STATES))
        name, capital = STATES[value - 1]
        subject = f"the state whose capital is {capital}" if indirect else name
        why = f"{name}, with the capital {capital}, is state {value}."
        return f"the place of {subject} in the order of joining the United States", value, why
    if kind == "country":
        name, capital, code = rng.choice(COUNTRIES)
        subject = f"the country whose capital is {capital}" if indirect else name
        why = f"{name}, with the capital {capital}, has the code {code}."
        return f"the international calling code of {subject}", int(code), why
    status = rng.choice(_STATUSES)
    why = f"{status.phrase} is {status.value}."
    return f'the HTTP status code for "{status.phrase}"', status.value, why


class Knowledge(Question):
    levels = len(FACTS)

    def __init__(self, level: int = 1, file: str | None = None) -> None:
        self.facts = FACTS[level - 1]
        self.given = read_questions(file) if file else []

    def generate(self, rng: Random) -> Content:
        if self.given:
            return {key: v for key, v in rng.choice(self.given).items() if key != "documents"}
        phrases, values, steps = zip(
            *(number(rng, self.facts > 1) for _ in range(self.facts)), strict=True
        )
        if self.facts == 1:
            answers = [str(values[0]), f"+{values[0]}"]
            return {"question": f"What is {phrases[0]}?", "answers": answers, "steps": list(steps)}
        rest = sum(values) % len(ELEMENTS)
        symbol, name = ELEMENTS[rest]
        question = (
            f"Add these numbers: {'; '.join(phrases)}. Take the remainder on dividing by "
            f"{len(ELEMENTS)}, and add 1. Which chemical symbol has that atomic number?"
        )
        total = f"{'+'.join(map(str, values))}={sum(values)}, which leaves {rest}."
        last = f"Element {rest + 1} is {name}."
        return {"question": question, "answers": [symbol], "steps": [*steps, total, last]}
