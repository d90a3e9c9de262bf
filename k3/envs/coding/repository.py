"""A generated repository: packages that were right, a README that says how, tests, and faults."""

import functools
import re
from dataclasses import dataclass
from random import Random

from k3.envs.coding.specs.calculator import calculator
from k3.envs.coding.specs.faults import Fault, broken, inject, symptoms
from k3.envs.coding.specs.pipeline import pipeline
from k3.envs.coding.specs.spec import Spec
from k3.envs.coding.specs.tally import tally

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
