"""A statement and its solution are written apart; these hold each to the other."""

import itertools
import re
from random import Random

import pytest

from k3.envs.coding.caller import call_all
from k3.envs.coding.specs import (
    STEPS,
    Grammar,
    calculator,
    mutations,
    pipeline,
    step,
    symptoms,
    tally,
)

VALUES = [4, -7, 12, 4, 9, 8, 1]
WORKED = {
    "drop_remainder": [-7, 12, 9, 8],
    "clamp": [4, -2, 10, 4, 9, 8, 1],
    "running_sums": [4, -3, 9, 13, 22, 30, 31],
    "differences": [4, -11, 19, -8, 5, -1, -7],
    "last_occurrences": [-7, 12, 4, 9, 8, 1],
    "rotate": [4, 9, 8, 1, 4, -7, 12],
    "window_maxima": [12, 12, 12, 9, 9],
    "sort_by_distance": [9, 12, 8, 4, 4, 1, -7],
    "reverse_blocks": [12, -7, 4, 8, 9, 4, 1],
    "merge_runs": [4, -7, 16, 9, 8, 1],
    "next_greater": [12, 12, -2, 9, -2, -2, -2],
    "ranks": [2, 0, 6, 2, 5, 4, 1],
    "add_positions": [7, -1, 21, 16, 24, 26, 22],
    "drop_valleys": [4, 12, 9, 8, 1],
    "evens_first": [4, 12, 4, 8, -7, 9, 1],
    "divide": [1, -2, 4, 1, 3, 2, 0],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_does_what_it_says(name):
    _, function = step(name, k=3, low=-2, high=10)
    assert call_all(function, (f"{name}({VALUES})", f"{name}([])")) == [str(WORKED[name]), "[]"]


GRAMMAR = Grammar(
    levels=[
        ("none", {"?": "the distance between a and b"}),
        ("right", {"@": "a minus b", "%": "the remainder of a by b, from 0 to |b| - 1"}),
        ("left", {"#": "a divided by b, rounded towards zero", "&": "the product"}),
    ],
    prefix=("~", "minus a"),
    brackets="[]",
    base=8,
    bits=8,
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("17", 15),
        ("7 @ 3 @ 1", 5),
        ("100 # 4 # 2", 8),
        ("~7#2", -3),
        ("~7 % ~5", 3),
        ("1 @ 2 & 3 ? ~~1", 6),
        ("[1 @ 2] & 3", -3),
        ("100 & 3", -64),
        ("1 ? 2 ? 3", "syntax"),
        ("1 # 0", "zero"),
        ("1 # 0 ]", "syntax"),
        ("8", "syntax"),
        ("", "syntax"),
    ],
)
def test_the_calculator_follows_its_grammar(text, value):
    program = "\n".join(GRAMMAR.modules().values())
    assert call_all(program, (f"evaluate({text!r})",)) == [repr(value)]


def obeys(number, sentence):
    digits, (a, *rest) = list(map(int, str(number))), map(int, re.findall(r"\d+", sentence))
    b, pairs = rest[0] if rest else 1, list(itertools.pairwise(digits))
    readings = {
        "The number is": lambda: number % b == a,
        "The sum of": lambda: sum(digits) % b == a,
        "Its last digit": lambda: (sum(digits[::-2]) - sum(digits[-2::-2])) % b == a,
        "by at most": lambda: all(abs(x - y) <= a for x, y in pairs),
        "by exactly": lambda: all(abs(x - y) != a for x, y in pairs),
        "add up to": lambda: all(x + y != a for x, y in pairs),
        "exceeds": lambda: all(y <= x + a for x, y in pairs),
        "at most twice": lambda: digits.count(a) in (1, 2),
        "odd number": lambda: (digits.count(a) + digits.count(b)) % 2,
        "anywhere after": lambda: not re.search(f"{b}.*{a}", str(number)),
    }
    (reading,) = (reading for words, reading in readings.items() if words in sentence)
    return reading()


@pytest.mark.parametrize("seed", range(14))
def test_a_tally_equals_trying_every_number_against_the_statement(seed):
    spec = tally(Random(seed))
    head, *rules = spec.statement.split("\n- ")
    power = 0 if "how many" in head else 2 if "squares" in head else 1
    good = [n for n in range(1, 3000) if all(obeys(n, rule) for rule in rules)]
    ranges = [(1, 2999), (good[0], good[-1]), (good[0] + 1, 1000), (good[-1], good[-1])]
    expected = [str(sum(n**power for n in good if low <= n <= high)) for low, high in ranges]
    assert call_all(spec.solution, tuple(f"tally{ends}" for ends in ranges)) == expected


@pytest.mark.parametrize(
    "draw", [lambda rng: pipeline(rng, 2), lambda r: pipeline(r, 9), calculator]
)
def test_hidden_calls_have_varied_results_and_raise_nothing(draw):
    for seed in range(40):
        spec = draw(Random(seed))
        assert spec == draw(Random(seed))
        assert len(set(spec.expected)) >= 10
        assert not [outcome for outcome in spec.expected if outcome.startswith("<")]


@pytest.mark.parametrize("draw", [lambda rng: pipeline(rng, len(STEPS)), calculator, tally])
def test_every_mutant_ends_and_most_are_caught(draw):
    spec = draw(Random(1))
    faults = [fault for item in spec.modules.items() for fault in mutations(*item)]
    assert sum(bool(symptoms(spec, [fault])) for fault in faults) > len(faults) / 2
