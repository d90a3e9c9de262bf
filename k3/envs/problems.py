"""A user's questions, as problems."""

import string
from typing import Any

from k3.data.read.problems import ANSWER, KEYS, problem_of
from k3.data.read.problems import Question as Row
from k3.data.read.record import Record
from k3.data.read.records import read_records
from k3.envs.answers import plain
from k3.envs.env import Content
from k3.errors import UserError

VERSION = 1
"""Of the files that `k3 env synthesize` writes."""
LONGEST_ANSWER = 200


def read_mathematics(file: str) -> list[Content]:
    def parse(record: Record) -> Content:
        row = _row(record)
        steps = [line.strip() for line in row.working.splitlines() if line.strip()]
        return {"question": row.question, "answers": [row.answer.strip("$ ")], "steps": steps}

    return read_records(file, parse, KEYS)


def read_questions(file: str) -> list[Content]:
    """Short answers, with other accepted ones, or multiple choice; maybe with `documents`."""
    return read_records(file, _question, KEYS | {"answers", "choices", "documents"})


def _row(record: Record) -> Row:
    row = problem_of(record)
    if not isinstance(row, Row):
        raise UserError("it has tests, so it belongs in a coding environment")
    if len(row.answer) > LONGEST_ANSWER:
        raise UserError(f"an answer of over {LONGEST_ANSWER} characters cannot be compared")
    return row


def _question(record: Record) -> Content:
    if (version := record.text("k3_version")) not in ("", str(VERSION)):
        raise UserError(f"k3_version: this k3 reads {VERSION}, not {version}")
    accepted = record.nested("answers") or record.get(*ANSWER)
    listed = list(map(str, accepted)) if isinstance(accepted, list) else []
    if first := listed[0] if listed else record.text("answers"):
        record = Record(record.place, record.fields | dict.fromkeys(ANSWER, first))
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
