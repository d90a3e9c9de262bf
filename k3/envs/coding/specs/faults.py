"""Breaks a solution, one token at a time, in ways that its hidden calls show."""

import io
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from k3.envs.coding.caller import call_all
from k3.envs.coding.specs.spec import Spec

_PAIRS = [("<", "<="), (">", ">="), ("==", "!="), ("+", "-"), ("+=", "-=")]
_PAIRS += [("and", "or"), ("min", "max"), ("all", "any"), ("//", "%")]
SWAPS = dict(_PAIRS) | {new: old for old, new in _PAIRS}


@dataclass(frozen=True)
class Fault:
    module: str
    right: str
    wrong: str
    """A whole line, which occurs once in the module."""


def mutations(module: str, source: str) -> Iterator[Fault]:
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.NUMBER:
            changes = [str(int(token.string) + change) for change in (-1, 1)]
        else:
            changes = [SWAPS[token.string]] if token.string in SWAPS else []
        for new in changes:
            line = token.line
            wrong = line[: token.start[1]] + new + line[token.end[1] :]
            if source.count(line) == 1 and wrong not in source:
                yield Fault(module, line, wrong)


def broken(spec: Spec, faults: list[Fault]) -> dict[str, str]:
    modules = dict(spec.modules)
    for fault in faults:
        modules[fault.module] = modules[fault.module].replace(fault.right, fault.wrong)
    return modules


def symptoms(spec: Spec, faults: list[Fault]) -> dict[str, str]:
    """The hidden calls that go wrong, with what they should give."""
    found = call_all("\n\n".join(broken(spec, faults).values()), spec.quick)
    cases = zip(spec.quick, found, spec.expected, strict=False)
    return {call: right for call, outcome, right in cases if outcome != right}


def inject(spec: Spec, count: int, rng: Random) -> list[Fault]:
    """At most `count`, in different modules. Each alone fails two hidden calls, and passes some."""
    candidates = [fault for item in spec.modules.items() for fault in mutations(*item)]
    rng.shuffle(candidates)
    faults: list[Fault] = []
    for fault in candidates:
        if len(faults) < count and all(fault.module != other.module for other in faults):
            trials = [[fault], [*faults, fault]] if faults else [[fault]]
            if all(2 <= len(symptoms(spec, trial)) < len(spec.quick) for trial in trials):
                faults.append(fault)
    return faults
