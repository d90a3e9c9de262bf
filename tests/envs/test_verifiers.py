import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from k3.envs import InfrastructureError
from k3.envs.answers import answers_with
from k3.envs.mathematics import verifier
from k3.envs.mathematics.verifier import equal, gives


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
        patch.setattr(verifier, "CPU_SECONDS", 0.3)
        assert not gives(r"\boxed{9^{9^{9^{9}}}}", "18")
    assert gives(r"\boxed{\frac{36}{2}}", "18")


def test_a_comparer_that_cannot_start_is_a_failure_and_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(verifier, "_comparer", verifier._Comparer())
    monkeypatch.setattr(verifier.sys, "executable", "false")
    with pytest.raises(InfrastructureError):
        gives(r"\boxed{\frac{36}{2}}", "18")


SAME = r"""
4.5e33 | 4.5\times10^{33} | 45 \cdot 10^{32} | 4.5×10³³ | 4.5E+33 | 4.5 x 10^33
1e-05 | 0.00001 | 10^{-5} | \frac{1}{100000}
90^\circ | 90° | 90^{\circ} | 90 | 90 \text{ degrees}
21 | \text{21} | \textbf{21} | 21\,\mathrm{cm^2} | \mathbf{21} | 21. | x = 21 | 21 apples
13535 | 13\,535 | 13{,}535 | 13,535 | 13,\!535 | \$13,535
7000000 | 7\text{ million} | 7,000,000
3\sqrt{13} | 3√13 | \sqrt{117}
12\text{ cm}^2 | 12\text{ square centimeters} | 12 | 12 cm^2
5\text{ m/s} | 5\,\mathrm{m\,s^{-1}} | 5 \text{ meters per second}
50\% | 50 | 0.5 | 50 \text{ percent} | 50%
\frac{1}{3} | 0.\overline{3} | 0.333333 | 1/3 | \frac13 | ⅓
\frac{5}{2} | 2\frac{1}{2} | 2 1/2 | 2½
4:30\text{ p.m.} | 4:30 PM | 16:30 | \text{4:30 pm}
52_8 | 52_{8} | 52₈ | 52
\text{east} | east | East | \textbf{East}
\text{(C)} | C | (C)
(3,\infty) | x>3 | 3 < x | x \in (3, \infty) | \left(3, \infty\right)
(-\infty,1)\cup[2,\infty) | x<1 \text{ or } x\geq2 | [2,∞)∪(-∞,1)
[-2,7] | -2 \le x \le 7 | x\in[-2,7]
-2, 1 | 1, -2 | \{1,-2\} | x=1 \text{ or } x=-2 | 1 \text{ and } -2
1\pm\sqrt{2} | 1-\sqrt2, 1+\sqrt2
(1,\frac{1}{2}) | (1, 0.5) | x=1, y=0.5 | (x,y)=(1,1/2) | \begin{pmatrix}1\\0.5\end{pmatrix}
y=2x+1 | 2x+1 | 4x-2y+2=0 | y = 1+2x
\begin{pmatrix}1&0.5\\0&2\end{pmatrix} | \begin{bmatrix} 1 & 1/2 \\ 0 & 2 \end{bmatrix}
\ln(ab) | \ln a+\ln b
2+3i | 3i+2
np.arcsin(10/13) | \arcsin\frac{10}{13}
0 | \sin^2 x+\cos^2 x-1 | 0.0
"""
DIFFERENT = r"""
1.6\times10^{-19} | 9.1×10⁻³¹ | 1.6\times10^{-18} | 0 | 1.61e-19
\frac{1}{3^{70}} | \frac{1}{3^{71}} | 0
\pi\cdot10^{-40} | 3\cdot10^{-40} | \sqrt{10}\cdot10^{-40}
10^{50}+\pi | 10^{50}+3 | 10^{50}
7 | 7\text{ million} | 7 million | 7\text{ or eight} | 7\text{ thousandths} | 7t | 7' | 7! | 7_9
7 | 7\text{ is wrong} | \text{not } 7 | \ge 7 | x>7 | 2x=7 | 7\text{ at most} | 7 \text{ (or 8)}
3t | 3 | 3s | 3T
x=3 | y=3 | x=-3
2x+y=3 | 3 | 2x+y=4 | 2x-y=3
5\text{ cm} | 5\text{ m} | 5\text{ cm}^2 | 5 km
5\text{ m/s} | 5\text{ m/s}^2 | 5\text{ s/m}
20^\circ C | 20^\circ F
0.5 | 0.5\% | 5\%
4:30\text{ p.m.} | 4:30\text{ a.m.} | 4:30 | 5:30 pm
3:30 | 1:10
52_8 | 52_9 | 53_8 | 42
east | seat | \text{teas}
\text{no} | on
(3,\infty) | x\ge3 | x<3 | [3,\infty)
x>3 | y>3 | -x>-3
(1,2) | (2,1) | [1,2] | (1,2] | \{1,2\} | (1,2,3)
x=1, y=2 | 2, 1 | x=2, y=1
1, 2 | 1 | 1, 2, 3 | 1, 1
|x| | x
0.1234567 | 0.1234568 | 0.123457
\frac{1}{3} | 0.333334 | 0.3333
"""


def pairs(table):
    rows = [line.split(" | ") for line in table.strip().splitlines()]
    return [(row[0], given) for row in rows for given in row[1:]]


def test_a_respelled_answer_passes():
    assert [pair for pair in pairs(SAME) if not equal(*pair)] == []


def test_another_answer_fails():
    assert [pair for pair in pairs(DIFFERENT) if equal(*pair)] == []


@pytest.mark.parametrize(
    ("gold", "reply", "right"),
    [
        ("9", r"\fbox{9}", True),
        ("9", r"In \boxed{}: \boxed{9}", True),
        ("0.25", r"\boxed{\tfrac14}, or \boxed{25\%}", True),
        ("-2, 1", r"\boxed{1} and \boxed{-2}", True),
        ("-2, 1", r"\boxed{1}", False),
    ],
)
def test_several_boxes_must_agree_or_hold_the_items(gold, reply, right):
    assert gives(reply, gold) is right


def spellings(kind, digits, power, mark):
    """Ways to write one answer. `mark` is its unit, its base or its variable."""
    whole, places = digits[0], digits[1:]
    if kind == "unit":
        short, long = mark
        numbers = [f"{whole}.{places}e{power}", rf"{whole}.{places}\times 10^{{{power}}}"]
        numbers.append(rf"{digits} \cdot 10^{{{power - len(places)}}}")
        units = [rf"\text{{ {short}}}", rf"\,\mathrm{{{short}}}", rf" \text{{ {long}}}"]
        return [number + unit for number in numbers for unit in units]
    if kind == "base":
        return [f"{digits}_{mark}", f"{digits}_{{{mark}}}", rf"\text{{{digits}}}_{{{mark}}}"]
    return [
        rf"\frac{{{digits}{mark}}}{{7}}\cdot10^{{{power}}}",
        rf"10^{{{power}}}\times\dfrac{{{digits}}}{{7}} {mark}",
        rf"\frac{{{2 * int(digits)}}}{{14}}\left({mark}\right)\cdot 10^{{{power}}}",
    ]


MARKS = {
    "unit": [("m", "metres"), ("cm", "centimeters"), ("kg", "kilograms"), ("s", "seconds")],
    "base": ["7", "8", "9"],
    "variable": ["x", "t", "T", "y"],
}


@pytest.mark.parametrize("kind", MARKS)
def test_changing_a_digit_unit_base_or_variable_never_passes_and_respelling_never_fails(kind):
    rng = Random(kind)
    for _ in range(12 if kind == "variable" else 200):
        digits = "".join(rng.choices("123456", k=rng.randint(2, 12)))
        power, (mark, other) = rng.randint(-40, 40), rng.sample(MARKS[kind], 2)
        gold, respelled = rng.sample(spellings(kind, digits, power, mark), 2)
        assert equal(gold, respelled), (gold, respelled)
        at = rng.randrange(len(digits))
        changed = digits[:at] + str(int(digits[at]) % 6 + 1) + digits[at + 1 :]
        for wrong in (spellings(kind, changed, power, mark), spellings(kind, digits, power, other)):
            assert not equal(gold, given := rng.choice(wrong)), (gold, given)


@pytest.mark.parametrize(
    ("gold", "given", "right"),
    [
        ("102", "10²", False),
        ("5", "5!", False),
        ("[1, 2)", "(1, 2]", False),
        ("11/2", "1½", False),
        ("-4", "−4", True),
        ("Paris", "**Paris!**", True),
        ("B", "(B).", True),
        ("1000", "(1,000)", True),
    ],
)
def test_a_short_answer_keeps_what_changes_its_value(gold, given, right):
    assert answers_with(f"Answer: {given}", [gold]) is right


def test_reported_replies_get_their_right_scores(shared):
    wrong = ("maths-tiny", "maths-dropped-words")
    for file in (shared / "cases").glob("maths-*.jsonl"):
        for row in map(json.loads, file.read_text("utf-8").splitlines()):
            assert gives(row["reply"], str(row["answer"])) is (file.stem not in wrong), row
