"""The choices of a multiple-choice question, and which of them an answer names."""

import re
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from k3.data.read.fields import (
    ANSWER,
    CHOICES,
    FileRecord,
    as_list,
    as_text,
    plain_keys,
    truth,
    unpacked,
)
from k3.errors import UserError
from k3.seeds import derive

_LETTERED = re.compile(r"\(?([A-Z])[.):]\s*(.*)", re.DOTALL)
_MARK = re.compile(r"(?:\A|(?<=\s))\(?([A-Za-z]) ?[.):]\s")
_STEMS = ("option_", "option", "choice_", "choice")
_LETTERED_COLUMNS = ("", *_STEMS, "op", "answer", "answer_")
_NUMBERED_COLUMNS = (*_STEMS, "sol")
_DISTRACTOR = re.compile(r"(distractor|incorrect_answer|wrong_answer)(s|_?\d)")


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]
    """What the file itself calls them, which may be 1, 2, 3."""
    right: str = ""
    """The letter, where the choices themselves say which is right."""

    def line(self, letter: str) -> str:
        return f"{letter}. {self.texts[LETTERS.index(letter)]}"

    def after(self, question: str) -> str:
        return "\n".join([question, *map(self.line, LETTERS[: len(self.texts)])])

    def named_by(self, written: str, is_number: bool = False) -> set[str]:
        """The letters that an answer can mean. In JSON a number is an index, as in MMLU."""
        texts = dict(zip(LETTERS, self.texts, strict=False))
        same = {letter for letter, text in texts.items() if text.strip() == written}
        if (bare := written.strip("().").upper()) in texts:
            return {bare}
        if not same and (named := _LETTERED.fullmatch(written)) and texts.get(named[1]) == named[2]:
            return {named[1]}
        if written in self.labels[: len(texts)]:
            return {LETTERS[self.labels.index(written)]}
        indexed = not any(map(str.isdecimal, self.labels))
        if indexed and written.isdecimal() and len(written) < 3 and int(written) < len(texts):
            return {LETTERS[int(written)]} | (set() if is_number else same)
        return same or {k for k, text in texts.items() if text.strip().lower() == written.lower()}

    def letter(self, answers: list[str], is_number: bool) -> str:
        named = {letter for answer in answers for letter in self.named_by(answer, is_number)}
        if len(named) != 1:
            written = ", ".join(answers)[:80]
            raise UserError(f"answer: {written!r} does not name one choice; give its letter")
        return named.pop()


def choices_of(record: FileRecord) -> Choices | None:
    """None if the question is open. A field that holds no choices stays unused."""
    mapped = [key for key, role in record.columns.items() if role == "choices"]
    if len(mapped) > 1:
        return _in_columns(record, mapped, [])
    if key := record.key(*CHOICES):
        if choices := _in_value(unpacked(record.value(key)), key):
            record.get(*CHOICES)
        return choices
    return _in_named_columns(record) or _with_distractors(record)


def _in_value(given: Any, key: str) -> Choices | None:
    labels: list[Any] = []
    scores: list[Any] = []
    if isinstance(given, str):
        given = _written_out(given)
    elif isinstance(given, dict):
        fields = plain_keys(given)
        if key == "target_scores":  # BIG-bench's.
            given, scores = list(given), list(given.values())
        elif "text" in fields:  # ARC's.
            given, labels = fields["text"], as_list(fields.get("label"))
        elif "choices" in fields:  # TruthfulQA's.
            given, scores = fields["choices"], as_list(fields.get("labels"))
        elif all(re.fullmatch(r"\(?([a-z]|\d\d?)[.)]?", name) for name in fields):
            labels = sorted(fields, key=lambda name: (len(name), name))
            given = [fields[name] for name in labels]
    if not isinstance(given, list):
        return None
    if all(isinstance(item, dict) for item in given):
        labels = [plain_keys(item).get("label") for item in given]
        given = [plain_keys(item).get("text", item) for item in given]
    if not 2 <= len(given) <= 26 or not all(isinstance(item, str | int | float) for item in given):
        return None
    texts = list(map(as_text, given))
    lettered = [_LETTERED.fullmatch(text) for text in texts]
    if "".join(found[1] for found in lettered if found) == LETTERS[: len(texts)]:
        texts = [found[2] for found in lettered if found]
    right = [text for text, score in zip(texts, scores, strict=False) if truth(score)]
    if len(right) > 1:
        raise UserError(f"choices: {len(right)} are marked as right, and one can be asked for")
    return _shuffled(texts, right[0]) if right else Choices(texts, list(map(str, labels)))


def _written_out(text: str) -> list[str]:
    """`A. one B. two`, on one line or several."""
    marks: list[re.Match[str]] = []
    for mark in _MARK.finditer(text := text.strip()):
        if mark[1].upper() == LETTERS[len(marks) : len(marks) + 1]:
            marks.append(mark)
    if not marks or marks[0].start():
        return []
    ends = [*(mark.start() for mark in marks[1:]), len(text)]
    return [text[m.end() : end].strip(" \n,;") for m, end in zip(marks, ends, strict=True)]


def _in_named_columns(record: FileRecord) -> Choices | None:
    """A, B, C, or `option_a`, `choice_1` and the like."""
    key = record.key(*ANSWER) or ""
    answer = record.value(key)
    for stems, marks in ((_LETTERED_COLUMNS, "abcdefghij"), (_NUMBERED_COLUMNS, "123456789")):
        for stem in stems:
            keys = [stem + mark for mark in marks]
            if not all(record.key(name) == name for name in keys[:2]):
                continue
            # A sum's operands are called `a` and `b` too.
            operands = not stem and record.spelled.get("a") == "a" and not record.key("d")
            if operands and str(answer).strip().lower() not in keys:
                continue
            # `datasets` counts a class label from 0, whatever the columns are called.
            from_one = marks[0] == "1" and not (key == "label" and isinstance(answer, int))
            return _in_columns(record, keys, list(marks) if from_one else [])
    return None


def _in_columns(record: FileRecord, keys: list[str], labels: list[str]) -> Choices | None:
    texts = [as_text(record.value(key), key) for key in keys[:26]]
    while texts and not texts[-1]:
        texts.pop()
    record.used.update(part for key in keys[:26] for part in (key, key.partition(".")[0]))
    return Choices(texts, labels) if texts else None


def _with_distractors(record: FileRecord) -> Choices | None:
    """GPQA's and SciQ's form: the right answer, and wrong ones beside it."""
    keys = [key for key in record.fields if _DISTRACTOR.fullmatch(key) and record.key(key)]
    if not keys or record.key(*ANSWER) != "correct_answer":
        return None
    right = record.text("correct_answer").strip()
    listed = (record.nested(key) if key.endswith("s") else record.get(key) for key in keys)
    wrong = [as_text(text, "choices").strip() for texts in listed for text in as_list(texts)]
    return _shuffled([right, *wrong[:25]], right)


def _shuffled(texts: list[str], right: str) -> Choices:
    """Such files give the right one first, and then `A` would earn every reward."""
    texts = sorted(dict.fromkeys(texts), key=lambda text: derive("choice", repr((texts, text))))
    return Choices(texts, [], LETTERS[texts.index(right)])
