import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from random import Random

import numpy as np
import pytest

from k3.envs import InfrastructureError
from k3.envs.answers import read_mathematics
from k3.envs.mathematics import env as equality
from k3.envs.mathematics import problems as contest
from k3.envs.mathematics import problems as school
from k3.envs.mathematics.env import gives


@pytest.mark.parametrize(
    ("gold", "reply", "right"),
    [
        ("1000", r"So \boxed{1,000}.", True),
        ("18", r"\boxed{\$18.00}", True),
        ("18", r"\boxed{18 \text{ dollars}}", True),
        ("18", "9*2=18\n#### 18", True),
        ("18", r"\boxed{18}, that is, \boxed{18}", True),
        (r"\frac{1}{2}", r"\boxed{0.5}", True),
        (r"\frac{3}{2}\sqrt{2}", r"\boxed{\dfrac{\sqrt{18}}{2}}", True),
        ("x^2-1", r"\boxed{(x-1)(x+1)}", True),
        ("18", r"\boxed{x = 9 \cdot 2 = 18}", True),
        ("18", r"\boxed{x = 17 = 18}", False),
        ("18", r"\boxed{-18}", False),
        ("18", r"\boxed{1.8}", False),
        ("18", r"\boxed{17} \boxed{18}", False),
        ("18", r"\boxed{17, 18}", False),
        ("18", r"\boxed{17 \text{ or } 18}", False),
        ("18", r"\boxed{18 \pm 1}", False),
        ("18", r"\boxed{17 = 18}", False),
        ("18", r"\boxed{18}" + "\n#### 17", False),
        ("18", "It is 17, 18 or 19.", False),
        ("18", r"\boxed{18", False),
        ("18", "\\boxed{\ud800}", False),
        (r"\frac{1}{3}", r"\boxed{0.33}", False),
    ],
)
def test_answers_are_compared_by_value_even_off_the_main_thread(gold, reply, right):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(gives, reply, gold).result() is right


def test_an_answer_that_takes_for_ever_is_wrong_and_harms_no_other(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(equality, "CPU_SECONDS", 0.3)
        assert not gives(r"\boxed{9^{9^{9^{9}}}}", "18")
    assert gives(r"\boxed{\frac{36}{2}}", "18")


def test_a_comparer_that_cannot_start_is_a_failure_and_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(equality, "_comparer", equality._Comparer())
    monkeypatch.setattr(equality.sys, "executable", "false")
    with pytest.raises(InfrastructureError):
        gives(r"\boxed{\frac{36}{2}}", "18")


def test_counts_match_published_ones():
    square = frozenset(itertools.product(range(6), repeat=2))
    assert contest.count_tilings(square) == 6728
    assert contest.count_trees(7, list(itertools.combinations(range(1, 8), 2))) == 7**5
    assert contest.expected_tosses("HTH", Fraction(1, 2)) == 10
    assert contest.expected_tosses("HH", Fraction(1, 6)) == 42


@pytest.mark.parametrize("counts", [(2, 2, 2), (3, 2, 2), (4, 2), (3, 3, 2)])
def test_bracelets_match_an_enumeration(counts):
    beads = "".join(colour * count for colour, count in zip("rgb", counts, strict=False))
    kinds = {
        min(side[n:] + side[:n] for side in (order, order[::-1]) for n in range(len(beads)))
        for order in set(itertools.permutations(beads))
    }
    assert contest.count_bracelets(counts) == len(kinds)


def _ratio_of_roots(a, _, b, c):
    r, s = np.roots([a, -b, -c])
    return r / s + s / r


def _median(a, b, c):
    x = (c * c - b * b + a * a) / (2 * a)
    return np.hypot(x - a / 2, np.sqrt(c * c - x * x))


NAIVE = {
    school.system: lambda a, b, e, c, d, f: np.linalg.solve([[a, b], [c, -d]], [e, f]).sum(),
    school.vieta: _ratio_of_roots,
    school.median: _median,
    school.wages: lambda rate, bonus, limit, hours, rent, weeks: (
        weeks * (sum(rate * (1 + bonus / 100 * (hour >= limit)) for hour in range(hours)) - rent)
    ),
    school.remainders: lambda *n: next(
        x
        for x in itertools.count(1)
        if all(x % m == r for r, m in zip(n[::2], n[1::2], strict=True))
    ),
    school.tower: lambda a, b, c, prime: pow(a, b**c, prime),
    school.sieve: lambda _, __, last, *by: sum(
        sum(x % n == 0 for n in by) == 1 for x in range(1, last + 1)
    ),
    contest.power_sum: lambda _, a, __, b, c, power, *rest: (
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
