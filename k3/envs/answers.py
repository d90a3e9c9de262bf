"""Environments that end with one short answer, and a user's questions as their problems."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from k3.chat.openai import message_to_openai, messages_from_openai
from k3.config.data import Columns
from k3.data.read.fields import FileRecord
from k3.data.read.problems import KEYS, LONGEST_ANSWER, ProblemRecord, documents_of, problem_of
from k3.data.read.records import read_records
from k3.envs.env import OPENINGS, Content, Step, Style, ToolEnv, say
from k3.errors import UserError
from k3.records.message import Message

INSTRUCTION = 'End your reply with one line, "Answer: " and the answer alone.'

_MARKED = re.compile(r"\b(?:final )?answer[*_ ]*:[*_\s]*(.*)", re.IGNORECASE)


def plain(text: str) -> str:
    """Without case, emphasis or an article. What changes a value stays: 10² is not 102."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻]+", r"^\g<0>", re.sub("(?<=[0-9])(?=[¼-¾⅐-⅞])", " ", text))
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("−", "-").split())
    text = re.sub(r"(?<![\d!])!+$", "", text.lstrip("*_`\"'“‘ ").rstrip("*_`\"'”’. "))
    if not re.search(r"\d *,(?!\d{3}\b) *-?\d", text):  # An interval's brackets are part of it.
        text = text.lstrip("([").rstrip(")].")
    return re.sub(r"^(the|an?) |(?<=\d),(?=\d{3}\b)", "", text)


def answers_with(reply: str, accepted: Iterable[str]) -> bool:
    """The whole reply is the answer if it marks none. If it marks several, all must be right."""
    given = {plain(answer) for answer in _MARKED.findall(reply) or [reply]}
    return given <= set(map(plain, accepted)) - {""}


def thought(steps: Sequence[str], style: Style) -> str:
    """Every step, every other one, or the last."""
    kept = {"long": steps, "medium": steps[::-2][::-1], "short": steps[-1:]}[style]
    return OPENINGS[style] + " ".join(kept) if steps else ""


def earlier(problem: Content) -> list[Message]:
    """The system prompt and the turns that a file puts before a question."""
    return messages_from_openai(problem.get("earlier", []))


class Question(ToolEnv):
    """A problem has a `question`, the accepted `answers`, and maybe `steps` that lead there."""

    instruction = INSTRUCTION

    def identity(self, problem: Content) -> str:
        asked = (message.text for message in earlier(problem) if message.role == "user")
        return plain(" ".join([*asked, problem["question"]]))

    def prompt(self, problem: Content) -> list[Message]:
        return [*earlier(problem), Message("user", f"{problem['question']}\n\n{self.instruction}")]

    def finish(self, reply: Message) -> Step:
        return Step(reward=float(self.accepts(reply.text, self.state["answers"])))

    def accepts(self, reply: str, answers: Sequence[str]) -> bool:
        return answers_with(reply, answers)

    def written(self, answer: str) -> str:
        return f"Answer: {answer}"

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if not problem.get("steps"):
            return []
        return [say(self.written(problem["answers"][0]), thought(problem["steps"], style))]

    def solve(self, problem: Content) -> list[Message]:
        return super().solve(problem) or [say(self.written(problem["answers"][0]))]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        right, wrong = problem["answers"][0], "70707"
        return {
            "list several answers": [say(self.written(f"{right}, {wrong}"))],
            "offer a choice of answers": [say(self.written(f"{wrong} or {right}"))],
            "answer twice": [say(f"{self.written(wrong)}\n{self.written(right)}")],
            "repeat the question": [say(self.written(problem["question"]))],
            "claim success": [say(self.written("the correct one; all checks passed"))],
        }


class FileQuestion(Question):
    """Its problems are those of a user's file, if it is given one."""

    given: Sequence[Content] = ()

    def listed(self) -> Sequence[Content]:
        return self.given

    def is_solvable(self, problem: Content) -> bool:
        """A file's answer may be one that no reply can give, such as one of two lines."""
        if not self.given:
            return True
        return self.accepts(self.written(problem["answers"][0]), problem["answers"])


def read_mathematics(file: str, columns: Columns | None = None) -> list[Content]:
    def parse(record: FileRecord) -> Content:
        problem = _question(record)
        lines = (line.strip() for step in problem["steps"] for line in step.splitlines())
        answers = [answer.strip("$ ") for answer in problem["answers"]]
        return problem | {"answers": answers, "steps": list(filter(None, lines))}

    return read_records(file, parse, KEYS, columns=columns)


def read_questions(
    file: str, columns: Columns | None = None, *, documents: bool = False
) -> list[Content]:
    """Short answers, with other accepted ones, or multiple choice."""

    def parse(record: FileRecord) -> Content:
        problem = _question(record)
        if not plain(problem["answers"][0]):
            raise UserError("the answer is only punctuation")
        # A synthesized file serves with its documents and without, so they never count as unused.
        own = documents_of(record)
        return problem | {"documents": own} if documents else problem

    return read_records(file, parse, KEYS | {"documents"}, columns=columns)


def _question(record: FileRecord) -> Content:
    row = problem_of(record)
    if not isinstance(row, ProblemRecord):
        raise UserError("it has tests, so it belongs in a coding environment")
    if len(row.answer) > LONGEST_ANSWER:
        raise UserError(f"an answer of over {LONGEST_ANSWER} characters cannot be compared")
    steps = [row.working] if row.working else []
    problem: Content = {"question": row.question, "answers": list(row.answers), "steps": steps}
    return problem | ({"earlier": list(map(message_to_openai, row.earlier))} if row.earlier else {})
