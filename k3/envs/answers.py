"""Environments that end with one short answer, and a user's questions as their problems."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from k3.data.read.files import FileRecord
from k3.data.read.problems import ANSWER, KEYS, problem_of
from k3.data.read.problems import ProblemRecord as Row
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

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        right, wrong = problem["answers"][0], "70707"
        return {
            "list several answers": [say(self.written(f"{right}, {wrong}"))],
            "offer a choice of answers": [say(self.written(f"{wrong} or {right}"))],
            "answer twice": [say(f"{self.written(wrong)}\n{self.written(right)}")],
            "repeat the question": [say(self.written(problem["question"]))],
            "claim success": [say(self.written("the correct one; all checks passed"))],
        }


# A user's questions, as problems.

VERSION = 1
"""Of the files that `k3 env synthesize` writes."""
LONGEST_ANSWER = 200


def read_mathematics(file: str) -> list[Content]:
    def parse(record: FileRecord) -> Content:
        row = _row(record)
        steps = [line.strip() for line in row.working.splitlines() if line.strip()]
        return {"question": row.question, "answers": [row.answer.strip("$ ")], "steps": steps}

    return read_records(file, parse, KEYS)


def read_questions(file: str) -> list[Content]:
    """Short answers, with other accepted ones, or multiple choice; maybe with `documents`."""
    return read_records(file, _question, KEYS | {"answers", "choices", "documents"})


def _row(record: FileRecord) -> Row:
    row = problem_of(record)
    if not isinstance(row, Row):
        raise UserError("it has tests, so it belongs in a coding environment")
    if len(row.answer) > LONGEST_ANSWER:
        raise UserError(f"an answer of over {LONGEST_ANSWER} characters cannot be compared")
    return row


def _question(record: FileRecord) -> Content:
    if (version := record.text("k3_version")) not in ("", str(VERSION)):
        raise UserError(f"k3_version: this k3 reads {VERSION}, not {version}")
    accepted = record.nested("answers") or record.get(*ANSWER)
    listed = list(map(str, accepted)) if isinstance(accepted, list) else []
    if first := listed[0] if listed else record.text("answers"):
        record = FileRecord(record.place, record.fields | dict.fromkeys(ANSWER, first))
    row = _row(record)
    problem: dict[str, Any] = {
        "question": row.question,
        "answers": [row.answer, *listed[1:]],
        "steps": [row.working] if row.working else [],
        "documents": _documents(record.nested("documents")),
    }
    letters = [record.text(letter) for letter in string.ascii_lowercase[:10]]
    if choices := record.nested("choices", "options") or list(filter(None, letters)):
        problem |= _multiple_choice(row.question, choices, record.get(*ANSWER))
    if not plain(problem["answers"][0]):
        raise UserError("the answer is only punctuation")
    return problem


def _multiple_choice(question: str, choices: Any, answer: Any) -> Content:
    if not isinstance(choices, list) or not 2 <= len(choices) <= 26:
        raise UserError("choices: expected a list of 2 to 26 texts")
    texts, letters = list(map(str, choices)), list(string.ascii_uppercase[: len(choices)])
    written = str(answer).strip()
    readings = {index for index, text in enumerate(texts) if text == written}
    if written.upper() in letters:
        readings = {letters.index(written.upper())}
    elif written.isdecimal() and int(written) < len(texts):
        # In JSON a number is an index, as in MMLU. A table's cell may be either.
        readings = {int(written)} | (set() if isinstance(answer, int) else readings)
    if len(readings) != 1:
        raise UserError(f"answer: {written!r} does not name one choice; give its letter")
    index, lines = readings.pop(), [f"{a}. {b}" for a, b in zip(letters, texts, strict=True)]
    question = "\n".join([question, *lines, "Answer with the letter."])
    return {"question": question, "answers": [letters[index], lines[index]]}


def _documents(given: Any) -> list[Content]:
    documents = []
    for entry in given if isinstance(given, list) else [given] if given else []:
        document = entry if isinstance(entry, dict) else {"text": entry}
        if not isinstance(document.get("text"), str):
            raise UserError("documents: expected texts, or objects with `title` and `text`")
        documents.append({"title": str(document.get("title") or ""), "text": document["text"]})
    return documents
