import itertools
import re
from fractions import Fraction
from random import Random

import numpy as np
import pytest

from k3.envs.answers import read_mathematics
from k3.envs.mathematics import problems
from k3.envs.mathematics.verifier import gives


def test_counts_match_published_ones():
    square = frozenset(itertools.product(range(6), repeat=2))
    assert problems.count_tilings(square) == 6728
    assert problems.count_trees(7, list(itertools.combinations(range(1, 8), 2))) == 7**5
    assert problems.expected_tosses("HTH", Fraction(1, 2)) == 10
    assert problems.expected_tosses("HH", Fraction(1, 6)) == 42


@pytest.mark.parametrize("counts", [(2, 2, 2), (3, 2, 2), (4, 2), (3, 3, 2)])
def test_bracelets_match_an_enumeration(counts):
    beads = "".join(colour * count for colour, count in zip("rgb", counts, strict=False))
    kinds = {
        min(side[n:] + side[:n] for side in (order, order[::-1]) for n in range(len(beads)))
        for order in set(itertools.permutations(beads))
    }
    assert problems.count_bracelets(counts) == len(kinds)


def _ratio_of_roots(a, _, b, c):
    r, s = np.roots([a, -b, -c])
    return r / s + s / r


def _median(a, b, c):
    x = (c * c - b * b + a * a) / (2 * a)
    return np.hypot(x - a / 2, np.sqrt(c * c - x * x))


NAIVE = {
    problems.system: lambda a, b, e, c, d, f: np.linalg.solve([[a, b], [c, -d]], [e, f]).sum(),
    problems.vieta: _ratio_of_roots,
    problems.median: _median,
    problems.wages: lambda rate, bonus, limit, hours, rent, weeks: (
        weeks * (sum(rate * (1 + bonus / 100 * (hour >= limit)) for hour in range(hours)) - rent)
    ),
    problems.remainders: lambda *n: next(
        x
        for x in itertools.count(1)
        if all(x % m == r for r, m in zip(n[::2], n[1::2], strict=True))
    ),
    problems.tower: lambda a, b, c, prime: pow(a, b**c, prime),
    problems.sieve: lambda _, __, last, *by: sum(
        sum(x % n == 0 for n in by) == 1 for x in range(1, last + 1)
    ),
    problems.power_sum: lambda _, a, __, b, c, power, *rest: (
        (np.roots([1, -a, -b, -c]) ** power).sum().real
    ),
}


@pytest.mark.parametrize("family", NAIVE, ids=lambda family: family.__name__)
def test_a_naive_solver_that_reads_only_the_question_agrees(family):
    for seed in range(20):
        question, answer, _ = family(Random(seed))
        answer = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"(\1/\2)", answer)
        answer = (
            re.sub(r"(?<=.)(?=\\sqrt)", "*", answer).replace("\\sqrt{", "(").replace("}", ")**.5")
        )
        expected = NAIVE[family](*map(int, re.findall(r"\d+", question)))
        assert eval(answer) == pytest.approx(expected, rel=1e-9)


def test_gsm8k_is_read_whole_and_each_solution_passes_only_its_own_problem(shared):
    rows = read_mathematics(str(shared / "data" / "gsm8k-test.jsonl"))
    written = re.findall(r'#### (.*?)"', (shared / "data" / "gsm8k-test.jsonl").read_text())
    assert len(rows) == len(written) == 1319
    for row, answer in zip(rows, written, strict=True):
        number = int(answer.replace(",", ""))
        assert gives(f"\\boxed{{{number}}}", row["answers"][0])
        assert not gives(f"\\boxed{{{number + 1}}}", row["answers"][0])
        assert "<<" not in "".join(row["steps"])
