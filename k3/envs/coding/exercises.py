"""Functions from a user's file, in HumanEval's or MBPP's form."""

import ast
import json
import re
import warnings
from pathlib import Path

from k3.data.read.limits import MAX_BROKEN
from k3.data.read.problems import KEYS, Exercise, problem_of
from k3.data.read.record import Record
from k3.data.read.records import read_records
from k3.envs.coding.calls import defines, fenced
from k3.errors import UserError
from k3.sandbox import Sandbox, SandboxError

_EXAMINER = Path(__file__).with_name("examiner.py").read_text("utf-8")


def read_exercises(file: str) -> list[Exercise]:
    return read_records(file, _exercise_of, KEYS, MAX_BROKEN)


def _exercise_of(record: Record) -> Exercise:
    exercise = problem_of(record)
    if not isinstance(exercise, Exercise):
        raise record.lacks("`test` or `test_list`")
    if fault := _syntax_fault(exercise.tests):
        raise UserError(f"the tests are not Python: {fault}")
    return exercise


def question(exercise: Exercise) -> str:
    if exercise.starter:
        return f"Complete this function.\n\n{fenced(exercise.starter.strip())}"
    text = exercise.question.strip()
    if len(exercise.examples) > 1:
        return f"{text}\n\nFor example:\n\n{fenced(exercise.examples[0])}"
    return f"{text}\n\nCall it `{exercise.entry_point}`." if exercise.entry_point else text


def passes(sandbox: Sandbox, exercise: Exercise, program: str) -> bool:
    starter, entry = exercise.starter, exercise.entry_point
    # A starter that stops at the function's head is not Python until it has a body.
    stubs = [text for text in (starter, f"{starter}\n    pass") if not _syntax_fault(text)][:1]
    imports = re.findall(
        r"(?m)^(?:import [\w., ]+|from [\w.]+ import [\w, *]+)$", exercise.solution
    )
    is_body = starter and not defines(program, entry) and program.lstrip("\r\n")[:1] in (" ", "\t")
    request = {
        "given": [*imports, *stubs],
        "program": [starter + program] if is_body else [*stubs, program],
        "entry": entry,
        "words": sorted(set(re.findall(r"\w+", exercise.tests))),
        "tests": exercise.tests,
    }
    execution = sandbox.python(_EXAMINER, json.dumps(request))
    if not execution.stdout.startswith(b"ready\n"):
        raise SandboxError(f"the tests did not start: {execution.report(400)}")
    return execution.succeeded and execution.stdout.endswith(b"\npassed\n")


def _syntax_fault(source: str) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse(source)
        except SyntaxError as error:
            return f"line {error.lineno}: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            return str(error) or "it is nested too deeply"
    return None
