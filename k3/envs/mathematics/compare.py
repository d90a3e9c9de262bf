"""A script that answers each line `[gold, given, seconds]`: are two formulas equal in value?

The parser is math-verify's. That library's comparison would round to six decimal places, ignore
the case of a variable and take the right side of any equation.
"""

import json
import resource
import signal
import sys
from functools import lru_cache
from random import Random
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig

MEMORY_BYTES = 4 * 2**30
DIGITS = 200
"""Two irrational values are equal if this many of their digits are."""
ROUNDED_DIGITS = 6
"""A decimal of this many significant digits stands for the endless one that it rounds."""


@lru_cache(maxsize=4096)
def read(latex: str) -> Any:
    tidying = NormalizationConfig(malformed_operators=True, boxed="none")
    conversion = ConversionConfig(lowercase_symbols=False)
    formula = latex2sympy(latex, normalization_config=tidying, conversion_config=conversion)
    return formula.xreplace({n: sympy.Rational(str(n)) for n in formula.atoms(sympy.Float)})


def equal(gold: str, given: str) -> bool:
    first, second = read(gold), read(given)
    return same(first, second) or rounds(gold, second) or rounds(given, first)


def same(first: Any, second: Any) -> bool:
    if first == second:
        return True
    pair = (first, second)
    if all(getattr(one, "is_Matrix", False) for one in pair):
        return first.shape == second.shape and all(map(same, first.doit(), second.doit()))
    if all(isinstance(one, sympy.Expr) for one in pair):
        return _same_value(first, second)
    if all(one.is_Relational for one in pair) and _same_relation(first, second):
        return True
    if any(isinstance(one, sympy.Eq) for one in pair):
        return False
    variables = {frozenset(one.free_symbols) for one in pair if not isinstance(one, sympy.Set)}
    return len(variables) <= 1 and _same_set(_as_set(first), _as_set(second))


def rounds(decimal: str, exact: Any) -> bool:
    whole, _, places = decimal.removeprefix("-").partition(".")
    if not (places and (whole + places).isdecimal()) or not exact.is_number:
        return False
    exact = exact.doit()
    ends = exact.is_Rational and 10**DIGITS % exact.q == 0
    if ends or len((whole + places).lstrip("0")) < ROUNDED_DIGITS:
        return False
    return bool(abs(exact - sympy.Rational(decimal)).evalf(DIGITS) * 10 ** len(places) < 0.5)


def _points(*formulas: Any) -> list[dict[Any, Any]]:
    """Positive values, as identities of roots and logarithms assume; either sign to tell |x|."""
    variables = sorted({v for formula in formulas for v in formula.free_symbols}, key=str)
    if not variables:
        return [{}]
    signed = any(f.has(sympy.Abs, sympy.sign, sympy.Max, sympy.Min) for f in formulas)
    rng = Random(0)

    def value() -> Any:
        sign = rng.choice((1, -1)) if signed else 1
        return sympy.Rational(sign * rng.randrange(999, 10**5), 9973)

    return [{variable: value() for variable in variables} for _ in range(8 if signed else 3)]


def _same_value(first: Any, second: Any) -> bool:
    for point in _points(first, second):
        a, b = (one.doit().subs(point).doit() for one in (first, second))
        if a == b and not (point and a.has(sympy.nan, sympy.zoo)):
            continue
        if a.is_Rational and b.is_Rational:
            return False
        if a == 0 or b == 0 or a.atoms(sympy.core.function.AppliedUndef):
            return bool(sympy.simplify(first - second) == 0)
        a, b = a.evalf(DIGITS + 20), b.evalf(DIGITS + 20)
        if not (a.is_finite and b.is_finite and abs(a - b) * 10**DIGITS <= abs(a)):
            return False
    return True


def _same_relation(first: Any, second: Any) -> bool:
    """Whether one is a multiple of the other, as `y = 2x + 1` is of `4x - 2y + 2 = 0`."""
    first, second = (r.reversed if r.rel_op in (">", ">=") else r for r in (first, second))
    a, b = first.lhs - first.rhs, second.lhs - second.rhs
    if first.rel_op != second.rel_op or not a.free_symbols:
        return False
    factor = sympy.simplify(a / b)
    return bool(factor.is_number and (factor > 0 or (factor < 0 and first.rel_op in ("==", "!="))))


def _as_set(formula: Any) -> Any:
    if isinstance(formula, sympy.Set):
        return formula.doit()
    if len(formula.free_symbols) != 1 or isinstance(formula, sympy.Expr):
        raise TypeError(f"{formula} is no set")
    return formula.as_set()


def _same_set(first: Any, second: Any) -> bool:
    if first == second:
        return True
    if isinstance(first, sympy.Interval) and isinstance(second, sympy.Interval):
        ends = map(same, first.args[:2], second.args[:2])
        return first.args[2:] == second.args[2:] and all(ends)
    parts = (sympy.Union, sympy.FiniteSet)
    return (
        any(isinstance(first, kind) and isinstance(second, kind) for kind in parts)
        and all(any(same(a, b) for b in second.args) for a in first.args)
        and all(any(same(a, b) for a in first.args) for b in second.args)
    )


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "darwin":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    read("\\frac{1}{2}")  # The parser's slow start is not the first answer's fault.
    for line in sys.stdin:
        gold, given, seconds = json.loads(line)
        # Counts CPU time, which a busy machine does not stretch, and kills even inside C code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = equal(gold, given)
        except Exception:  # The parser raises that very class for what is no formula.
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
