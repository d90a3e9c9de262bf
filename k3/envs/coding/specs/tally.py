"""Sums over the numbers up to 10¹⁸ whose digits obey some rules: too many to try one by one."""

import textwrap
from dataclasses import dataclass
from random import Random

from k3.envs.coding.specs.spec import Spec

MEASURES = ("how many there are", "their sum", "the sum of their squares")

_TALLY = '''\
from collections import defaultdict
from functools import cache

START = tuple(start for start, _, _ in RULES)


@cache
def advance(states, digit):
    """None once a rule is broken for good."""
    after = tuple(read(state, digit) for state, (_, read, _) in zip(states, RULES))
    return None if None in after else after


def extend(into, states, moments, digits):
    """Appends each digit to some numbers, known by their count, sum and sum of squares."""
    count, total, squares = moments
    for digit in digits:
        after = advance(states, digit)
        if after is not None:
            sums = into[after]
            sums[0] += count
            sums[1] += 10 * total + digit * count
            sums[2] += 100 * squares + 20 * digit * total + digit * digit * count


def up_to(limit):
    below, on_limit, prefix = {{}}, START, 0
    for place, top in enumerate(map(int, str(max(limit, 0)))):
        longer = defaultdict(lambda: [0, 0, 0])
        for states, moments in below.items():
            extend(longer, states, moments, range(10))
        if place > 0:
            extend(longer, START, (1, 0, 0), range(1, 10))
        if on_limit is not None:
            digits = range(1 if place == 0 else 0, top)
            extend(longer, on_limit, (1, prefix, prefix * prefix), digits)
            on_limit = advance(on_limit, top)
        below, prefix = longer, 10 * prefix + top
    ends = list(below.items())
    if on_limit is not None and limit > 0:
        ends.append((on_limit, (1, limit, limit * limit)))
    return sum(
        moments[{measure}]
        for states, moments in ends
        if all(accepts(state) for state, (_, _, accepts) in zip(states, RULES))
    )


def tally(low, high):
    return up_to(high) - up_to(low - 1)
'''


@dataclass(frozen=True)
class Rule:
    """An automaton over the digits, from the first."""

    sentence: str
    start: int
    read: str
    """The body of a function of `state` and `digit`."""
    accepts: str = "True"


def _residue(rng: Random) -> Rule:
    modulus = rng.choice((7, 9, 11, 13))
    rest, weight = rng.randrange(modulus), rng.choice((10, 1, -1))
    subject = {
        10: "The number",
        1: "The sum of its digits",
        -1: "Its last digit, minus the one before, plus the one before that, and so on,",
    }[weight]
    sentence = f"{subject} is congruent to {rest} modulo {modulus}."
    earlier = {10: "+ 10 * state", 1: "+ state", -1: "- state"}[weight]
    return Rule(sentence, 0, f"return (digit {earlier}) % {modulus}", f"state == {rest}")


def _neighbours(rng: Random) -> Rule:
    gap, total = rng.randint(2, 6), rng.randint(6, 13)
    sentence, broken = rng.choice(
        [
            (f"Neighbouring digits differ by at most {gap}.", f"abs(digit - state) > {gap}"),
            (f"No neighbouring digits differ by exactly {gap}.", f"abs(digit - state) == {gap}"),
            (f"No neighbouring digits add up to {total}.", f"digit + state == {total}"),
            (f"No digit exceeds the one before it by more than {gap}.", f"digit - state > {gap}"),
        ]
    )
    return Rule(sentence, -1, f"if state >= 0 and {broken}:\n    return None\nreturn digit")


def _occurrences(rng: Random) -> Rule:
    a, b = rng.sample(range(10), 2)
    return rng.choice(
        [
            Rule(
                f"The digit {a} occurs at most twice, and at least once.",
                0,
                f"seen = state + (digit == {a})\nreturn None if seen > 2 else seen",
                "state >= 1",
            ),
            Rule(
                f"The digits {a} and {b}, counted together, occur an odd number of times.",
                0,
                f"return (state + (digit == {a} or digit == {b})) % 2",
                "state == 1",
            ),
            Rule(
                f"No digit {b} stands anywhere after a digit {a}.",
                0,
                f"if state == 1 and digit == {b}:\n    return None\n"
                f"return 1 if digit == {a} else state",
            ),
        ]
    )


def tally(rng: Random) -> Spec:
    rules = {draw.__name__[1:]: draw(rng) for draw in (_residue, _neighbours, _occurrences)}
    measure = rng.randrange(len(MEASURES))
    statement = (
        "`tally(low, high)` takes integers with 1 <= low <= high <= 10**18. Of the integers from "
        "`low` to `high`, both included, it considers those that obey all these rules when written "
        f"in decimal, and returns {MEASURES[measure]}, exactly, within a second.\n"
    ) + "".join(f"\n- {rule.sentence}" for rule in rules.values())
    readers = "".join(
        f"def {name}(state, digit):\n{textwrap.indent(rule.read, '    ')}\n\n\n"
        for name, rule in rules.items()
    )
    table = "".join(
        f"    ({rule.start}, {name}, lambda state: {rule.accepts}),\n"
        for name, rule in rules.items()
    )
    legend = (
        "# The state before any digit, the state after another, and whether it may be the last."
    )
    modules = {
        "rules": f"{readers}{legend}\nRULES = [\n{table}]\n",
        "sums": _TALLY.format(measure=measure),
    }

    def call(digits: int) -> str:
        high = rng.randrange(10 ** (digits - 1), 10**digits)
        return f"tally({rng.randint(1, high // 3 + 1)}, {high})"

    shown = (call(3), call(4))
    quick = ("tally(1, 1)", "tally(1, 1000)", *map(call, (1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 4)))
    return Spec("tally", statement, modules, shown, quick, (call(11), f"tally(1, {10**18})"))
