"""RL problems from a file: a question with an answer, or with tests."""

import re
from dataclasses import dataclass
from pathlib import Path

from k3.data.read.files import MAX_BROKEN, FileRecord, Place
from k3.data.read.records import read_records
from k3.errors import UserError

QUESTION = ("question", "problem", "prompt", "instruction", "query", "text", "input")
ANSWER = ("final_answer", "expected_answer", "answer", "ground_truth", "target", "label", "output")
WORKING = ("solution", "rationale", "explanation")
TESTS = ("test", "tests", "test_list", "test_code", "unit_tests")
PROGRAM = ("canonical_solution", "code", "solution")
KEYS = frozenset({*QUESTION, *ANSWER, *WORKING, *TESTS, *PROGRAM, "entry_point"})


@dataclass(frozen=True)
class ProblemRecord:
    place: Place
    question: str
    answer: str
    """The final answer alone, as the file writes it."""
    working: str = ""
    """A worked solution, if the file has one."""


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


def read_problems(
    source: str | Path, max_broken: float = MAX_BROKEN
) -> list[ProblemRecord | Exercise]:
    return read_records(source, problem_of, KEYS, max_broken)


def problem_of(record: FileRecord) -> ProblemRecord | Exercise:
    question = record.text(*QUESTION)
    if not question.strip():
        raise record.lacks("`question` or `prompt`")
    if record.get(*TESTS):
        return _exercise(record, question)
    if record.get("instruction") == question and record.text("input"):
        question += "\n\n" + record.text("input")
    working = record.text(*WORKING)
    written = record.text(*ANSWER)
    worked, mark, answer = (written or working).rpartition("####")
    if mark and "\n" not in answer.strip():
        working = re.sub(r"<<[^<>\n]*>>", "", worked)  # GSM8K's notes for a calculator.
    elif boxed := _boxed(written or working):
        answer, working = boxed, working or written
    else:
        answer, working = (written, working) if written else (working, "")
    if not answer.strip():
        raise record.lacks("`answer` or `tests`")
    return ProblemRecord(record.place, question.strip(), answer.strip(), working.strip())


def _boxed(text: str) -> str:
    _, mark, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if mark else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return ""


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
