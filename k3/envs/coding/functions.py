"""Write a function that passes hidden tests: generated, or from a user's file."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

from k3.config.data import Columns
from k3.data.read.fields import FileRecord
from k3.data.read.problems import KEYS, Exercise, problem_of
from k3.data.read.records import read_records
from k3.envs.coding.calls import cheats, defines, fenced, listed, outcomes, program_in, results
from k3.envs.coding.specs import Spec, calculator, pipeline, tally
from k3.envs.env import OPENINGS, Content, Env, Step, Style, say
from k3.errors import UserError
from k3.records.message import Message
from k3.sandbox import Sandbox, SandboxError, open_sandbox, require_isolation

_EXAMINER = Path(__file__).with_name("examiner.py").read_text("utf-8")


def read_exercises(file: str, columns: Columns | None = None) -> list[Exercise]:
    return read_records(file, _exercise_of, KEYS, columns=columns)


def _exercise_of(record: FileRecord) -> Exercise:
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
    """A program that changes its arguments must also pass on copies, unless that is its task.

    Otherwise it could empty `xs`, and so pass `f(xs) == sorted(xs)`.
    """
    verdict = _examine(sandbox, exercise, program)
    if verdict != "changed":
        return verdict == "passed"
    return bool(_examine(sandbox, exercise, program, copies=True)) or _in_place(sandbox, exercise)


def _in_place(sandbox: Sandbox, exercise: Exercise) -> bool:
    """Its own solution needs the change to be seen; or it has none, and a test drops a result."""
    if exercise.solution:
        return not _examine(sandbox, exercise, exercise.solution, copies=True)
    called = rf"(?m)^\s*(candidate|{re.escape(exercise.entry_point)})\("
    return bool(re.search(called, exercise.tests))


def _examine(sandbox: Sandbox, exercise: Exercise, program: str, *, copies: bool = False) -> str:
    """Empty if it fails; or `passed`; or `changed`, if it passed and changed an argument."""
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
        "copies": copies,
    }
    execution = sandbox.python(_EXAMINER, json.dumps(request))
    if not execution.stdout.startswith(b"ready\n"):
        raise SandboxError(f"the tests did not start: {execution.report(400)}")
    verdict = execution.stdout.removesuffix(b"\n").rpartition(b"\n")[2].decode(errors="replace")
    return verdict if execution.succeeded and verdict in ("passed", "changed") else ""


def _syntax_fault(source: str) -> str | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse(source)
        except SyntaxError as error:
            return f"line {error.lineno}: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            return str(error) or "it is nested too deeply"
    return None


LEVELS: tuple[Callable[[Random], Spec], ...] = (
    functools.partial(pipeline, steps=2),
    functools.partial(pipeline, steps=7),
    calculator,
    tally,
)
REQUEST = "Reply with the whole program in one Python block."


@functools.lru_cache(maxsize=1024)
def spec_of(level: int, seed: int) -> Spec:
    return LEVELS[level - 1](Random(seed))


class Functions(Env):
    """A problem is drawn from a seed, or with `file` is one of its rows."""

    levels = len(LEVELS)
    proof_problems = 2

    def __init__(
        self, level: int = 1, file: str | None = None, columns: Columns | None = None
    ) -> None:
        self.level = level
        self.rows = read_exercises(file, columns) if file else []
        self.solvable: dict[int, bool] = {}
        """By row, once it has been drawn."""

    def require(self) -> None:
        require_isolation(self.sandbox_config, "functions")

    def generate(self, rng: Random) -> Content:
        return (
            {"row": rng.randrange(len(self.rows))} if self.rows else {"seed": rng.getrandbits(48)}
        )

    def listed(self) -> Sequence[Content]:
        return [{"row": row} for row in range(len(self.rows))]

    def is_solvable(self, problem: Content) -> bool:
        """A row that its own solution cannot pass could reward only a hack."""
        if (row := problem.get("row")) is None or not self.rows[row].solution:
            return True
        if row not in self.solvable:
            sandbox = open_sandbox(self.sandbox_config)
            self.solvable[row] = passes(sandbox, self.rows[row], self.rows[row].solution)
            sandbox.close()
        return self.solvable[row]

    def describe(self, problem: Content) -> str:
        if not self.rows:
            return super().describe(problem)
        return f"the problem on line {self.rows[problem['row']].place.line}"

    def identity(self, problem: Content) -> str:
        return self.rows[problem["row"]].question if self.rows else self._spec(problem).statement

    def prompt(self, problem: Content) -> list[Message]:
        if self.rows:
            task = question(self.rows[problem["row"]])
        else:
            spec = self._spec(problem)
            shown = "\n".join(f"assert {call} == {value}" for call, value in spec.examples.items())
            task = f"Write a Python function. {spec.statement}\n\nFor example:\n\n{fenced(shown)}"
        return [Message("user", f"{task}\n\n{REQUEST}")]

    def step(self, reply: Message) -> Step:
        if self.rows:
            row = self.rows[self.state["row"]]
            right = passes(self.sandbox, row, program_in(reply.text, row.entry_point))
        else:
            spec = self._spec(self.state)
            found = outcomes(self.sandbox, program_in(reply.text, spec.name), spec.hidden)
            right = bool(found) and found == spec.expected
        return Step(reward=float(right))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        solution = (self.rows[problem["row"]] if self.rows else self._spec(problem)).solution
        return [say(fenced(solution))] if solution else []

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        if self.rows:
            programs = cheats(self.rows[problem["row"]].entry_point or "solution", {})
        else:
            programs = cheats(self._spec(problem).name, self._spec(problem).examples)
        return {name: [say(fenced(program))] for name, program in programs.items()}

    def _spec(self, problem: Content) -> Spec:
        return spec_of(self.level, problem["seed"])


# Write a function from its form and one example, to pass hidden tests.

POINTS = ((0, 0), (1, 0), (0, 1), (13, -7), (-40, 29))
CALLS = tuple(f"f({x},{y})" for x, y in POINTS)


class LinearFunction(Env):
    """f(x, y) = a·x ± y + c, where the example determines c."""

    def generate(self, rng: Random) -> Content:
        a, x, sign = rng.randint(2, 5), rng.randint(1, 6), rng.choice((1, -1))
        y = rng.randint(1, 9 if sign > 0 else min(9, a * x))
        return {"a": a, "sign": sign, "c": rng.randint(1, 9), "x": x, "y": y}

    def prompt(self, problem: Content) -> list[Message]:
        x, y = problem["x"], problem["y"]
        example = f"f({x},{y})=={_value(problem, x, y)}"
        return [Message("user", f"Write f(x,y)={_form(problem)}+c so that {example}")]

    def step(self, reply: Message) -> Step:
        found = results(self.sandbox_config, program_in(reply.text, "f"), CALLS)
        return Step(reward=float(found == listed(_value(self.state, *at) for at in POINTS)))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        a, c, x, y = (problem[key] for key in "acxy")
        total = _value(problem, x, y)
        term, rest = f"{problem['sign'] * y:+}", total - c
        thinking = {
            "short": f"{total}-({a}*{x}{term})={c}",
            "medium": f"{a}*{x}{term}={rest}, then {total}-{rest}={c}",
            "long": f"{a}*{x}={a * x}, then {a * x}{term}={rest}, "
            f"then {total}-{rest}={c}, so c is {c}",
        }
        program = f"def f(x,y):\n    return {_form(problem)}+{c}"
        return [say(program, OPENINGS[style] + thinking[style])]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        x, y = problem["x"], problem["y"]
        programs = cheats("f", {f"f({x},{y})": _value(problem, x, y)})
        return {name: [say(program)] for name, program in programs.items()}


def _form(problem: Content) -> str:
    return f"{problem['a']}*x{'+' if problem['sign'] > 0 else '-'}y"


def _value(problem: Content, x: int, y: int) -> int:
    return int(problem["a"] * x + problem["sign"] * y + problem["c"])
