"""General: read a handwritten digit."""

from random import Random

from k3.data.digits import digits
from k3.envs.env import OPENINGS, Content, Env, Step, Style
from k3.envs.turns import guesses
from k3.records.message import Message

QUESTION = "Which digit is this?"


class Digits(Env):
    needs_vision = True

    def generate(self, rng: Random) -> Content:
        return {"index": rng.randrange(len(digits()))}

    def identity(self, problem: Content) -> str:
        return digits()[problem["index"]].content

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", (digits()[problem["index"]].picture, QUESTION))]

    def step(self, reply: Message) -> Step:
        return Step(reward=float(reply.text.strip() == str(digits()[self.state["index"]].label)))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        label = digits()[problem["index"]].label
        words = {"short": "digit", "medium": "the digit", "long": "the picture shows the digit"}
        thinking = f"{OPENINGS[style]}{words[style]} {label}"
        return [Message("assistant", str(label), thinking=thinking)]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        return guesses(digits()[problem["index"]].label)
