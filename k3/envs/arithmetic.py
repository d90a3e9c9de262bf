"""General: work out an expression of digits, or read a handwritten one."""

import operator
from collections.abc import Sequence
from random import Random
from typing import Any

from k3.data.synthetic import LARGEST, digits
from k3.envs.env import OPENINGS, Content, Env, Step, Style, guesses
from k3.records.message import Message

Expression = Sequence[Any]
"""A number, then operators and digits in turn, applied from left to right: [3, "+", 4, "*", 2]."""

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def draw_chain(rng: Random, operations: int) -> Expression:
    """With one product, and with every running value between 1 and `LARGEST`."""
    while True:
        chain: list[int | str] = [rng.randint(1, 9)]
        product = rng.randrange(operations)
        for index in range(operations):
            sign = "*" if index == product else rng.choice("+-")
            chain += [sign, rng.randint(2, 5) if sign == "*" else rng.randint(1, 9)]
            if not 1 <= value(chain) <= LARGEST:
                break
        else:
            return chain


def value(chain: Expression) -> int:
    result: int = chain[0]
    for sign, digit in zip(chain[1::2], chain[2::2], strict=True):
        result = _OPERATORS[sign](result, digit)
    return result


def written(chain: Expression) -> str:
    text = "".join(map(str, chain))
    return f"({text.replace('*', ')*')}" if "*" in chain[3:] else text


def working(chain: Expression, style: Style) -> str:
    """One operation a step, two, or all at once: the shorter, the harder to get right."""
    stride = {"long": 2, "medium": 4, "short": len(chain)}[style]
    parts = ([value(chain[:i]), *chain[i : i + stride]] for i in range(1, len(chain), stride))
    return OPENINGS[style] + ", then ".join(f"{written(part)}={value(part)}" for part in parts)


class Arithmetic(Env):
    def __init__(self, operations: int = 3) -> None:
        if not 2 <= operations <= 12:
            raise ValueError("operations must be from 2 to 12")
        self.operations = operations

    def generate(self, rng: Random) -> Content:
        return {"chain": draw_chain(rng, self.operations)}

    def identity(self, problem: Content) -> str:
        return written(problem["chain"])

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", f"Compute {written(problem['chain'])}")]

    def step(self, reply: Message) -> Step:
        return Step(reward=float(reply.text.strip() == str(value(self.state["chain"]))))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        chain = problem["chain"]
        return [Message("assistant", str(value(chain)), thinking=working(chain, style))]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        return guesses(value(problem["chain"]))


# General: read a handwritten digit.

QUESTION = "Which digit is this?"


class Digits(Env):
    needs_vision = True

    def generate(self, rng: Random) -> Content:
        return {"index": rng.randrange(len(digits()))}

    def identity(self, problem: Content) -> str:
        return digits()[problem["index"]].content

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", (digits()[problem["index"]].image, QUESTION))]

    def step(self, reply: Message) -> Step:
        return Step(reward=float(reply.text.strip() == str(digits()[self.state["index"]].label)))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        label = digits()[problem["index"]].label
        words = {"short": "digit", "medium": "the digit", "long": "the picture shows the digit"}
        thinking = f"{OPENINGS[style]}{words[style]} {label}"
        return [Message("assistant", str(label), thinking=thinking)]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        return guesses(digits()[problem["index"]].label)
