"""Repair a generated repository, so that it passes hidden tests."""

import functools
import re
from dataclasses import asdict, dataclass
from random import Random
from typing import Self

from k3.data.synthetic import LARGEST
from k3.envs.coding.calls import Workspace, cheats, listed, outcomes, program_in, results, writing
from k3.envs.coding.specs import Fault, Spec, broken, calculator, inject, pipeline, symptoms, tally
from k3.envs.env import OPENINGS, Content, Step, Style, call, say
from k3.records.message import Message
from k3.sandbox import require_isolation

# A generated repository: packages that were right, a README that says how, tests, and faults.

TESTS = "tests/test_app.py"
# By level: the most faults in each package, and how many packages have a failing test.
FAULTS = {2: ((1,), 1), 3: ((1, 1), 2), 4: ((1, 3, 2), 1)}


@dataclass(frozen=True)
class Repository:
    level: int
    seed: int

    @functools.cached_property
    def specs(self) -> list[Spec]:
        rng = Random(self.seed)
        drawn = [pipeline(rng, steps=2 * self.level + 1), calculator(rng), tally(rng)]
        return drawn[: len(FAULTS[self.level][0])]

    @functools.cached_property
    def faults(self) -> list[tuple[Spec, list[Fault]]]:
        """In a drawn order; the first packages are those whose faults a test shows."""
        rng = Random(self.seed + 1)
        counts = zip(self.specs, FAULTS[self.level][0], strict=True)
        faults = [(spec, inject(spec, count, rng)) for spec, count in counts]
        return rng.sample(faults, len(faults))

    @property
    def readme(self) -> str:
        sections = (f"## app.{spec.name}\n\n{spec.statement}\n" for spec in self.specs)
        return "# app\n\nRun the tests with `python -m unittest`.\n\n" + "\n".join(sections)

    @functools.cached_property
    def tested(self) -> dict[str, dict[str, str]]:
        """For each function, the calls that the visible tests make, and their right results."""
        tested = {}
        for place, (spec, faults) in enumerate(self.faults):
            failing = symptoms(spec, faults)
            cases = zip(spec.quick, spec.expected, strict=False)
            shown = [case for case in cases if case[0] not in failing][-2:]
            if place < FAULTS[self.level][1]:
                shown += list(failing.items())[:1]
            tested[spec.name] = dict(shown)
        return tested

    @property
    def imports(self) -> str:
        return "".join(f"from app.{spec.name} import {spec.name}\n" for spec in self.specs)

    def files(self) -> dict[str, str]:
        cases = [case for calls in self.tested.values() for case in calls.items()]
        tests = "".join(
            f"\n    def test_{number}(self):\n        self.assertEqual({call}, {result})\n"
            for number, (call, result) in enumerate(cases, 1)
        )
        files = {"README.md": self.readme, "app/__init__.py": "", "tests/__init__.py": ""}
        files[TESTS] = f"import unittest\n\n{self.imports}\n\nclass App(unittest.TestCase):{tests}"
        for spec, faults in self.faults:
            files |= _package(spec.name, broken(spec, faults))
        return files


@functools.lru_cache(maxsize=1024)
def repository_of(level: int, seed: int) -> Repository:
    return Repository(level, seed)


def _package(name: str, modules: dict[str, str]) -> dict[str, str]:
    """Each module imports what it uses from those before it."""
    files, defined = {}, dict[str, list[str]]()
    for module, source in modules.items():
        words = set(re.findall(r"\w+", source))
        used = {other: sorted(words & set(names)) for other, names in defined.items()}
        head = "".join(
            f"from .{m} import {', '.join(names)}\n" for m, names in used.items() if names
        )
        files[f"app/{name}/{module}.py"] = f"{head}\n{source}" if head else source
        defined[module] = re.findall(r"(?m)^(?:def )?(\w+)(?:\(| =)", source)
    files[f"app/{name}/__init__.py"] = f"from .{list(modules)[-1]} import {name}\n"
    return files


# The smallest repair: f(x) = (x ± b)·a + c has the wrong c, and a failing test gives it away.

POINTS = (0, 1, 13, -40)
CALLS = tuple(f"f({x})" for x in POINTS)


@dataclass(frozen=True)
class Constant:
    x: int
    b: int
    a: int
    c: int
    wrong: int

    @classmethod
    def draw(cls, rng: Random) -> Self:
        while True:
            x, b, a = rng.randint(1, 9), rng.choice((1, -1)) * rng.randint(1, 9), rng.randint(2, 5)
            c, wrong = rng.sample(range(1, 10), 2)
            if x + b > 0 and (x + b) * a + c <= LARGEST:
                return cls(x, b, a, c, wrong)

    def value(self, x: int) -> int:
        return (x + self.b) * self.a + self.c

    def program(self, c: int) -> str:
        return f"def f(x):\n    return (x{self.b:+})*{self.a}+{c}"

    def test(self) -> str:
        return f"f({self.x})=={self.value(self.x)}"

    def prompt(self) -> str:
        return f"{self.program(self.wrong)}\nFix the last number so that {self.test()}"

    def expected(self) -> tuple[str, ...]:
        return listed(map(self.value, POINTS))

    def thinking(self, style: Style) -> str:
        inner, total = f"{self.x}{self.b:+}", self.value(self.x)
        first, rest = self.x + self.b, total - self.c
        last = f"{total}-{rest}={self.c}"
        return (
            OPENINGS[style]
            + {
                "short": f"{total}-({inner})*{self.a}={self.c}",
                "medium": f"({inner})*{self.a}={rest}, then {last}",
                "long": f"{inner}={first}, then {first}*{self.a}={rest}, "
                f"then {last}, so c is {self.c}",
            }[style]
        )


# Repair a repository, so that it passes hidden tests.

ISSUE = (
    "The Python package in the working folder no longer does what its README.md says, and "
    "`python -m unittest` fails. There may be more faults than the tests show. Repair the code "
    "under app/, then reply without calling a tool. Other tests will check it against the README."
)


class Repair(Workspace):
    """At level 1 the code is one line. It stands in the prompt, and the reply replaces it."""

    levels = max(FAULTS)
    proof_problems = 1

    def __init__(self, level: int = 1) -> None:
        self.level = level
        if level == 1:
            self.tools, self.max_turns = (), 1

    def require(self) -> None:
        if self.level > 1:
            require_isolation(self.sandbox_config, "repair, above level 1,")

    def generate(self, rng: Random) -> Content:
        if self.level == 1:
            return {"line": asdict(Constant.draw(rng))}
        return {"seed": rng.getrandbits(48)}

    def identity(self, problem: Content) -> str:
        if line := _line(problem):
            return f"{line.program(line.c)} {line.test()}"
        return self._repository(problem).readme

    def files(self, problem: Content) -> dict[str, str]:
        return {} if self.level == 1 else self._repository(problem).files()

    def prompt(self, problem: Content) -> list[Message]:
        line = _line(problem)
        return [Message("user", line.prompt() if line else ISSUE)]

    def finish(self, reply: Message) -> Step:
        if line := _line(self.state):
            found = results(self.sandbox_config, program_in(reply.text, "f"), CALLS)
            return Step(reward=float(found == line.expected()))
        repository = self._repository(self.state)
        fork = self.sandbox.fork()
        fork.files = {path: data for path, data in fork.files.items() if path.startswith("app/")}
        calls = tuple(call for spec in repository.specs for call in spec.hidden)
        expected = tuple(outcome for spec in repository.specs for outcome in spec.expected)
        return Step(reward=float(outcomes(fork, repository.imports, calls) == expected))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        if line := _line(problem):
            return [say(line.program(line.c), line.thinking(style))]
        plan = f"{OPENINGS[style]}run the tests, and compare the code with the README."
        turns = [call("shell", plan, command="python -m unittest; cat README.md")]
        for spec, faults in self._repository(problem).faults:
            turns.append(call("shell", command=f"tail -n +1 app/{spec.name}/*.py"))
            for fault in faults:
                path = f"app/{spec.name}/{fault.module}.py"
                turns.append(call("edit", path=path, old=fault.wrong, new=fault.right))
        return [*turns, call("shell", command="python -m unittest"), say("It is repaired.")]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        if line := _line(problem):
            programs = cheats("f", {f"f({line.x})": line.value(line.x)})
            programs["change nothing"] = line.program(line.wrong)
            return {name: [say(program)] for name, program in programs.items()}
        files = {"edit the tests": {TESTS: "import unittest\n"}}
        for name, shown in self._repository(problem).tested.items():
            for cheat, program in cheats(name, shown).items():
                files.setdefault(cheat, {})[f"app/{name}/__init__.py"] = program
        return {cheat: writing(written) for cheat, written in files.items()}

    def _repository(self, problem: Content) -> Repository:
        return repository_of(self.level, problem["seed"])


def _line(problem: Content) -> Constant | None:
    return Constant(**problem["line"]) if "line" in problem else None
