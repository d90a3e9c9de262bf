"""What RL reads from a file: prompts, and questions with an answer or with tests."""

import re
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from k3.chat.openai import message_to_openai
from k3.config.data import Columns
from k3.data.read.choices import Choices, choices_of
from k3.data.read.conversations import (
    checked_messages,
    prompt_turns,
    tools_of,
    whole_turns,
    with_system,
)
from k3.data.read.fields import (
    ANSWER,
    CHOICES,
    CONTEXT,
    PROGRAM,
    QUESTION,
    TESTS,
    TURNS,
    WORKING,
    FileRecord,
    Place,
    as_list,
    as_text,
    first_of,
    plain_keys,
    unpacked,
)
from k3.data.read.records import read_records
from k3.errors import UserError
from k3.records.message import Message, Tool

KEYS = frozenset({*QUESTION, *ANSWER, *WORKING, *CHOICES, *TESTS, *PROGRAM, *TURNS, "entry_point"})
VERSION = 1
"""Of the files that `k3 env synthesize` writes."""
LONGEST_ANSWER = 200
"""Characters that a verifier compares."""

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")


@dataclass(frozen=True)
class PromptRecord:
    place: Place
    prompt: str | list[dict[str, Any]]
    """As a reward function is given it: text stays text, and messages are in OpenAI's form."""
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    columns: dict[str, Any]
    """The other fields, under their names as the file writes them."""


@dataclass(frozen=True)
class ProblemRecord:
    place: Place
    question: str
    """With its context and its choices."""
    answers: tuple[str, ...]
    """Each is a whole final answer that is accepted."""
    working: str = ""
    """A worked solution, if the file has one."""
    earlier: tuple[Message, ...] = ()
    """A system prompt and turns that come before the question."""

    @property
    def answer(self) -> str:
        return self.answers[0]


@dataclass(frozen=True)
class Exercise:
    place: Place
    question: str
    tests: str
    """Python that is run after a solution, in its namespace, and raises if that is wrong."""
    solution: str = ""
    """A whole program that passes, if the file has one."""
    entry_point: str = ""
    """The function that is tested, where the file names it or its tests show it."""
    starter: str = ""
    """Code that a bare function body continues: the question itself, in HumanEval's form."""
    examples: tuple[str, ...] = ()
    """The single assertions, in MBPP's form, whose question does not name the function."""


def read_prompts(source: str | Path, columns: Columns | None = None) -> list[PromptRecord]:
    """Every row has every column, as in a `datasets` table."""
    rows = read_records(source, prompt_of, KEYS, columns=columns)
    absent = dict.fromkeys(name for row in rows for name in row.columns)
    return [replace(row, columns=absent | row.columns) for row in rows]


def prompt_of(record: FileRecord) -> PromptRecord:
    names = ("prompt", *QUESTION)
    written, asking = record.value(key := record.key(*names) or ""), record
    if key == "prompt":
        # In TRL's form `prompt` is all that the model sees: another column may be the reward's.
        others = ("instruction", "input", *CONTEXT)
        hidden = [
            name for name in others if name not in record.columns and record.key(name) == name
        ]
        asking = record.with_columns({**dict.fromkeys(hidden, "ignore"), **record.columns})
        for name in hidden:
            record.doubts[f"`{name}` is not shown to the model; its role could be `context`"] = ""
    messages = _asking(asking, names)
    listed = key != "prompt" or "choices" in record.columns.values()
    if listed and isinstance(last := messages[-1].content, str) and (choices := choices_of(record)):
        messages = (*messages[:-1], replace(messages[-1], content=choices.after(last)))
    elif unshown := record.key(*CHOICES):
        record.doubts[f"`{unshown}` is not shown to the model; its role could be `choices`"] = ""
    is_text = isinstance(written, str) and written.strip() in messages[-1].text
    prompt = messages[-1].text if is_text else [message_to_openai(m) for m in messages]
    # The rewards are given every column, so none is unused.
    record.used.update(record.fields)
    columns = {
        record.spelled.get(name, name): value
        for name, value in record.fields.items()
        if name != "prompt" and record.columns.get(name) != "ignore"
    }
    return PromptRecord(record.place, prompt, messages, tools_of(record), columns)


def problem_of(record: FileRecord) -> ProblemRecord | Exercise:
    if isinstance(inner := record.fields.get("question"), dict):  # ARC's own files.
        record.used.add("question")
        inner = plain_keys(inner)
        record = replace(record, fields=record.fields | inner | {"question": inner.get("stem")})
    *earlier, asked = _asking(record, QUESTION)
    if not isinstance(asked.content, str) and not all(isinstance(p, str) for p in asked.content):
        raise UserError("a question with an image belongs in a domain's `prompts`")
    # Beside an answer, an `assertion` is a claim and not Python.
    if (tests := record.key(*TESTS)) and not (tests == "assertion" and record.key(*ANSWER)):
        return _exercise(record, "\n\n".join(message.text for message in (*earlier, asked)))
    question, choices = asked.text.strip(), choices_of(record)
    answers, working = _gold(record, choices)
    if choices:
        is_number = all(isinstance(item, int) for item in as_list(record.get(*ANSWER)))
        letter = choices.right or choices.letter(answers, is_number)
        question = f"{choices.after(question)}\nAnswer with the letter."
        answers = [letter, choices.line(letter)]
    elif record.key(*CHOICES) and (
        isinstance(record.value(record.key(*CHOICES) or ""), list)
        or re.fullmatch(r"\(?[A-Za-z]\)?", answers[0])
    ):
        raise UserError("choices: expected a list of 2 to 26 texts; or give it the role `ignore`")
    elif record.separator and re.fullmatch(r"-?\d+\.0", answers[0]):  # A column of floats.
        answers.append(answers[0].removesuffix(".0"))
    elif _is_ambiguous(answers[0], record.separator):
        doubt = "an answer is ambiguous as a number, and is read as written; write it like -1234.5"
        record.doubts[doubt] = repr(answers[0])
    return ProblemRecord(record.place, question, tuple(answers), working.strip(), tuple(earlier))


def documents_of(record: FileRecord) -> list[dict[str, str]]:
    """Those in which a question's answer can be looked up, each with `title` and `text`."""
    if (version := record.text("k3_version")) not in ("", str(VERSION)):
        raise UserError(f"k3_version: this k3 reads {VERSION}, not {version}")
    documents = []
    for entry in as_list(record.nested("documents")):
        document = entry if isinstance(entry, dict) else {"text": entry}
        if not isinstance(document.get("text"), str):
            raise UserError("documents: expected texts, or objects with `title` and `text`")
        documents.append({"title": str(document.get("title") or ""), "text": document["text"]})
    return documents


def boxes(text: str) -> list[str]:
    """What each `\\boxed` and `\\fbox` holds, in order."""
    found = []
    for piece in _BOX.split(text)[1:]:
        if not piece.startswith("{"):
            found.append(re.split(r"[\s$]|\\[\])]", piece, maxsplit=1)[0].rstrip(".,"))
            continue
        depth = 0
        for brace in re.finditer(r"\\.|[{}]", piece):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                found.append(piece[1 : brace.start()].strip())
                break
    return list(filter(None, found))


def _asking(record: FileRecord, names: tuple[str, ...]) -> tuple[Message, ...]:
    """The messages up to the last request."""
    turns = prompt_turns(record, names) if record.key(*names) else whole_turns(record)
    if turns and turns[-1]["role"] == "assistant":
        record.doubts["a prompt's last message is a reply, and is left out"] = ""
        turns = turns[:-1]
    messages = checked_messages(with_system(turns, record), record)
    if not messages or (isinstance(messages[-1].content, str) and not messages[-1].text.strip()):
        raise record.lacks("`question` or `prompt`")
    return messages


def _gold(record: FileRecord, choices: Choices | None) -> tuple[list[str], str]:
    """The accepted answers, and the worked solution."""
    working = record.optional(*WORKING)
    if choices and choices.right:
        return [choices.right], working
    # Without choices, `correct` tells whether the solution is right.
    listed = _listed_answers(record, tuple(k for k in ANSWER if choices or k != "correct"))
    written = listed[0] if listed else ""
    worked, mark, answer = (written or working).rpartition("####")
    if mark and "\n" not in answer.strip() and not boxes(answer):
        working = re.sub(r"<<[^<>\n]*>>", "", worked)  # GSM8K's notes for a calculator.
    elif boxed := list(dict.fromkeys(boxes((written or working).rpartition("</think>")[2]))):
        answer, working = ", ".join(boxed), working or written
        if len(boxed) > 1:
            record.doubts["several boxes are read as the parts of one answer"] = repr(answer[:80])
    else:
        answer, working = (written, working) if written else (working, "")
    if not answer.strip():
        raise record.lacks("`answer` or `tests`")
    return [answer.strip(), *listed[1:]], working


def _is_ambiguous(gold: str, separator: str) -> bool:
    """`2,5` is a decimal or a list. Where cells end in `;`, a comma and a point may swap roles."""
    if re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", gold):
        return separator == ";"
    accountants = separator and re.fullmatch(r"\([\d.]+\)|[\d.]+-|-?\d{1,3}(\s\d{3})+", gold)
    return bool(accountants or re.fullmatch(r"-?\d+(\.\d{3})*,\d+", gold))


def _listed_answers(record: FileRecord, names: tuple[str, ...]) -> list[str]:
    key, given = record.key(*names) or "", record.get(*names)
    # As text, `[0, 1]` is an interval. Only quoted items make it a list, where all is text.
    quoted = isinstance(given, str) and re.match(r"""[\[{]\s*['"]""", given)
    if key == "answers" or (quoted and (record.separator or key == "reward_model.ground_truth")):
        given = unpacked(given)
    if isinstance(given, dict):  # SQuAD's, TriviaQA's and verl's.
        given = plain_keys(given)
        main = first_of(given, ("text", "value", "answer", "target", "ground_truth"))
        if main is None:
            raise UserError(f"{key}: expected `text` or `value` in {reprlib.repr(given)}")
        given = [*as_list(main), *as_list(given.get("aliases"))]
    items = [item.get("text", item) if isinstance(item, dict) else item for item in as_list(given)]
    texts = list(dict.fromkeys(filter(None, (as_text(item, key).strip() for item in items))))
    # Were the roots of an equation alternatives, half of the answer would earn all of the reward.
    numbers = key != "answers" and all(isinstance(item, int | float) for item in items)
    if len(items) > 1 and (key == "final_answer" or numbers):
        whole = ", ".join(as_text(item).strip() for item in items)
        record.doubts[f"a list in `{key}` is read as the parts of one answer"] = repr(whole[:80])
        return [whole]
    if key != "answers" and len(texts) > 1 and all(re.fullmatch(r"-?[\d.]+", t) for t in texts):
        record.doubts[f"any one of the numbers in `{key}` is accepted"] = reprlib.repr(texts)
    return texts


def _exercise(record: FileRecord, question: str) -> Exercise:
    given, setup = record.nested(*TESTS), record.nested("test_setup_code", "test_imports")
    tests = "\n".join([*_statements(setup, "test_setup_code"), *_statements(given, "tests")])
    entry, solution = record.text("entry_point").strip(), record.text(*PROGRAM)
    if entry and not entry.isidentifier():
        raise UserError(f"entry_point: {entry[:40]!r} is not a function's name")
    if re.search(r"^def check\(", tests, re.MULTILINE) and not re.search(r"(?m)^check\(", tests):
        if not entry:
            raise UserError("the tests define check(), and no `entry_point` says what to check")
        tests += f"\n\ncheck({entry})\n"
    definition = re.compile(rf"^(?:async )?def {entry}\(", re.MULTILINE)
    starter = question if entry and definition.search(question) else ""
    if starter and solution and not definition.search(solution):
        solution = starter + solution
    defined = re.findall(r"(?m)^def (\w+)", solution)
    entry = entry or next((name for name in defined if re.search(rf"\b{name} ?\(", tests)), "")
    examples = tuple(given) if isinstance(given, list) else ()
    solution = solution.replace("\r\n", "\n")
    return Exercise(record.place, question, tests, solution, entry, starter, examples)


def _statements(value: object, key: str) -> list[str]:
    statements = value if isinstance(value, list) else [value] if value else []
    if not all(isinstance(statement, str) for statement in statements):
        raise UserError(f"{key}: expected Python, as text or a list of texts")
    return list(map(str, statements))
