"""General: add several digits."""

from collections.abc import Sequence
from random import Random

from k3.envs.env import Content, Env, Step, Style
from k3.records.message import Message


def draw_terms(rng: Random, count: int) -> list[int]:
    return [rng.randint(1, 9) for _ in range(count)]


def written(terms: Sequence[int]) -> str:
    return "+".join(map(str, terms))


def working(terms: Sequence[int], style: Style) -> str:
    """Adds one term a step, two a step, or all at once: the shorter, the harder to get right."""
    stride = {"long": 1, "medium": 2, "short": len(terms)}[style]
    steps = []
    for first in range(1, len(terms), stride):
        operands = [sum(terms[:first]), *terms[first : first + stride]]
        steps.append(f"{written(operands)}={sum(operands)}")
    return ",".join(steps)


class Arithmetic(Env):
    def __init__(self, terms: int = 4) -> None:
        if terms < 2:
            raise ValueError("terms must be at least 2")
        self.terms = terms

    def generate(self, rng: Random) -> Content:
        return {"terms": draw_terms(rng, self.terms)}

    def identity(self, problem: Content) -> str:
        return written(problem["terms"])

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", f"Add {written(problem['terms'])}.")]

    def step(self, reply: Message) -> Step:
        return Step(reward=float(reply.text.strip() == str(sum(self.state["terms"]))))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        terms = problem["terms"]
        return [Message("assistant", str(sum(terms)), thinking=working(terms, style))]
