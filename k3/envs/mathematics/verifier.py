"""Whether a reply's boxed answer is the right one.

Notation is compared here, and formulas in a process of their own (compare.py), since no time limit
can interrupt 9^9^9^9 within this one.
"""

import atexit
import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

from k3.envs.mathematics import notation
from k3.envs.mathematics.notation import Items, ValueWithUnit, compact, split
from k3.errors import InfrastructureError

CPU_SECONDS = 5.0
LONGEST = 1000
"""Characters in all of a reply's different answers."""

_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|ne|lt|gt)(?![a-z])")
_NAME = re.compile(r"(\\?[a-zA-Z]+(_\w|_\{[^{}]*\}|'|\^\{-1\})*)?(\([a-zA-Z,]+\)|(?<=\w)\(\d+\))?")
"""What may stand before `=`: `x_1`, `f(x)`, `f(2)` or `(x, y)`."""


def gives(reply: str, gold: str) -> bool:
    """Every box must hold the answer, or the boxes its items. GSM8K's last line `####` is a box."""
    last = re.findall(r"^####(.*\d.*)\Z", reply.strip(), re.MULTILINE)
    given = list(dict.fromkeys([*notation.boxed(reply), *map(str.strip, last)]))
    if not given or sum(map(len, given)) > LONGEST:
        return False
    return all(equal(gold, one) for one in given) or (
        len(given) > 1 and equal(gold, ", ".join(given))
    )


def equal(gold: str, given: str) -> bool:
    return _same_answer(notation.respell(gold), notation.respell(given))


def _same_answer(gold: str, given: str) -> bool:
    if not given or compact(gold) == compact(given):
        return bool(given)
    if _INEQUALITY.search(gold + given) or re.search(r"\\(cup|in)(?![a-z])", gold + given):
        return _same_region(gold, given)
    first, second = Items.of(gold), Items.of(given)
    if len(first.items) == len(second.items) == 1:
        return _same_statement(first.items[0], second.items[0])
    if len(first.items) != len(second.items):
        if any(len(one.items) == 1 and "=" in one.items[0] for one in (first, second)):
            return _same_statement(gold, given)
        return _same_vector(first, given) or _same_vector(second, gold)
    brackets = {first.brackets, second.brackets}
    # Bare values answer `x = 1, y = 2` only in that order.
    fewer, more = sorted(len(_names(one.items)) for one in (first, second))
    if brackets <= {"", "{}"} and (fewer or more <= 1):
        return _same_in_any_order(first.items, second.items)
    in_order = len(brackets) == 1 or brackets == {"", "()"}
    return in_order and all(map(_same_answer, first.items, second.items))


def _names(items: list[str]) -> set[str]:
    return {item.partition("=")[0].strip() for item in items if "=" in item}


def _same_in_any_order(golds: list[str], given: list[str]) -> bool:
    left = list(given)
    for gold in golds:
        if (match := next((one for one in left if _same_answer(gold, one)), None)) is None:
            return False
        left.remove(match)
    return True


def _same_vector(row: Items, column: str) -> bool:
    found = re.fullmatch(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}", column)
    items = [item.strip() for item in found[1].split("\\\\") if item.strip()] if found else []
    is_vector = row.brackets in ("()", "[]") and len(items) == len(row.items)
    return is_vector and all(map(_same_answer, row.items, items))


def _same_region(gold: str, given: str) -> bool:
    """Intervals and inequalities: `x < 1 or x > 2` is a union, and `x ∈ S` is S."""
    regions, names = [], set()
    for text in (gold, given):
        if member := re.fullmatch(r"(\\?[a-zA-Z]+) *\\in(?![a-z]) *(.+)", text):
            names.add(member[1])
            text = member[2]
        elif _INEQUALITY.search(text):
            names.add(" ".join(sorted(set(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]\b", text)))))
        regions.append(split(notation.unwrapped(text), r"\\cup|,? *\bor\b") or [text])
    first, second = regions
    return (
        len(names) <= 1
        and len(first) == len(second)
        and all(any(_comparer.equal(a, b) for b in second) for a in first)
        and all(any(_comparer.equal(a, b) for a in first) for b in second)
    )


def _same_statement(gold: str, given: str) -> bool:
    """`x = 9·2 = 18` says 18, and `17 = 18` says nothing."""
    first, second = split(gold, "="), split(given, "=")
    if not (first and second and all(first + second)):
        return False
    if len(first) == len(second) == 2 and _comparer.equal(gold, given):
        return True
    names = [s.pop(0) for s in (first, second) if len(s) > 1 and _NAME.fullmatch(compact(s[0]))]
    if len(set(map(compact, names))) > 1:
        return False
    return all(_same_value(a, b) for a in first for b in second)


def _same_value(gold: str, given: str) -> bool:
    if compact(gold) == compact(given):
        return True
    pair = (gold, given)
    if any(len(Items.of(one).items) > 1 for one in pair):
        return not any("=" in one for one in pair) and _same_answer(gold, given)
    if any(clocks := [notation.clock(one) for one in pair]):
        return clocks[0] == clocks[1]
    if any(numerals := [notation.numeral(one) for one in pair]):
        # The question names the base, so a reply may leave it out.
        return numerals[0] == numerals[1] or bool(numerals[0] and numerals[0][0] == compact(given))
    if any(phrases := [notation.phrase(one) for one in pair]):
        return len({p or one.casefold() for p, one in zip(phrases, pair, strict=True)}) == 1
    if all(len(terms) > 1 for terms in (split(gold, ":"), split(given, ":"))):
        a, b = split(gold, ":"), split(given, ":")
        return len(a) == len(b) and all(map(_same_value, a, b))
    first, second = ValueWithUnit.of(gold), ValueWithUnit.of(given)
    if not (first and second) or not _same_unit(first.unit, second.unit):
        return False
    percent, plain = (first, second) if first.unit else (second, first)
    if percent.unit == {"%"} and not plain.unit:
        if _same_formula(rf"\frac{{{percent.value}}}{{100}}", plain.value):
            return True
        if plain is first and re.match(r"0\.|\\frac", gold):
            return False  # The answer is a share, and 0.5% is not 0.5.
    return _same_formula(first.value, second.value)


def _same_unit(gold: frozenset[str], given: frozenset[str]) -> bool:
    """The question names the unit, so either may leave it out, or the scale of a temperature."""
    degrees = "°" in gold & given and (gold < given or given < gold)
    return not gold or not given or gold == given or degrees


def _same_formula(gold: str, given: str) -> bool:
    numbers = [notation.number(gold), notation.number(given)]
    if None not in numbers:
        return numbers[0] == numbers[1]
    # The parser would pass over these, and read `3'` as 3 or `52_8 + 0` as 52.
    skipped = [re.findall(r"['\"]|\d *_|\\ldots|\\approx", one) for one in (gold, given)]
    return skipped[0] == skipped[1] and _comparer.equal(gold, given)


class _Comparer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None

    def equal(self, gold: str, given: str, retries: int = 1) -> bool:
        with self.lock:
            verdict = self._ask(json.dumps([gold, given, CPU_SECONDS]))
            status = None if verdict else self.stop()
        if verdict or status == -signal.SIGPROF:
            return verdict == "true\n"
        if retries:
            return self.equal(gold, given, retries - 1)
        raise InfrastructureError(f"the process that compares formulas ended with status {status}")

    def _ask(self, request: str) -> str:
        script, pipe = Path(__file__).with_name("compare.py"), subprocess.PIPE
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", script], stdin=pipe, stdout=pipe, text=True
        )
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        return self.process.stdout.readline()

    def stop(self) -> int | None:
        if not (process := self.process):
            return None
        self.process = None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()


_comparer = _Comparer()
atexit.register(_comparer.stop)
