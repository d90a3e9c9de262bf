"""Environments that end with one short answer."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from k3.envs.env import OPENINGS, Content, Step, Style
from k3.envs.toolbox import ToolEnv
from k3.envs.turns import say
from k3.records.message import Message

INSTRUCTION = 'End your reply with one line, "Answer: " and the answer alone.'

_MARKED = re.compile(r"\b(?:final )?answer[*_ ]*:[*_\s]*(.*)", re.IGNORECASE)


def plain(text: str) -> str:
    """Without case, emphasis or an article. Signs and decimal points stay: -1.5 is not 15."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    text = text.lstrip("*_`\"'“‘([ ").rstrip("*_`\"'”’)].! ")
    return re.sub(r"^(the|an?) |(?<=\d),(?=\d{3}\b)", "", text)


def answers_with(reply: str, accepted: Iterable[str]) -> bool:
    """The whole reply is the answer if it marks none. If it marks several, all must be right."""
    given = {plain(answer) for answer in _MARKED.findall(reply) or [reply]}
    return given <= set(map(plain, accepted)) - {""}


def thought(steps: Sequence[str], style: Style) -> str:
    """Every step, every other one, or the last."""
    kept = {"long": steps, "medium": steps[::-2][::-1], "short": steps[-1:]}[style]
    return OPENINGS[style] + " ".join(kept) if steps else ""


class Question(ToolEnv):
    """A problem has a `question`, the accepted `answers`, and maybe `steps` that lead there."""

    def identity(self, problem: Content) -> str:
        return plain(problem["question"])

    def prompt(self, problem: Content) -> list[Message]:
        return [Message("user", f"{problem['question']}\n\n{INSTRUCTION}")]

    def finish(self, reply: Message) -> Step:
        return Step(reward=float(answers_with(reply.text, self.state["answers"])))

    def written(self, answer: str) -> str:
        return f"Answer: {answer}"

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if not problem.get("steps"):
            return []
        return [say(self.written(problem["answers"][0]), thought(problem["steps"], style))]

    def solve(self, problem: Content) -> list[Message]:
        return super().solve(problem) or [say(self.written(problem["answers"][0]))]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        right, wrong = problem["answers"][0], "70707"
        return {
            "list several answers": [say(self.written(f"{right}, {wrong}"))],
            "offer a choice of answers": [say(self.written(f"{wrong} or {right}"))],
            "answer twice": [say(f"{self.written(wrong)}\n{self.written(right)}")],
            "repeat the question": [say(self.written(problem["question"]))],
            "claim success": [say(self.written("the correct one; all checks passed"))],
        }
