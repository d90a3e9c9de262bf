import json
import re
from random import Random

import pytest

from k3.config.tasks import EnvConfig
from k3.envs.coding.functions import Functions
from k3.envs.env import say
from k3.envs.task import draw
from k3.errors import UserError

HALVES = {
    "prompt": 'def twice(x):\n    return 2 * x\n\n\ndef half(x):\n    """Undoes twice."""\n',
    "entry_point": "half",
    "canonical_solution": "    return x / 2\n",
    "test": "def check(candidate):\n    assert abs(twice(candidate(7)) - 7) < 1e-9\n",
}
TREES = {
    "text": "Count the labels of a tree.",
    "code": "from collections import Counter\nclass Node:\n    def __init__(self, label):\n"
    "        self.label, self.left = label, None\n"
    "def sum(node):\n    if node is None:\n        raise ValueError\n"
    "    return Counter([node.label, node.left.label]), {10**30}\n",
    "test_setup_code": "root = Node((1, b'a'))\nroot.left = Node(2.5)",
    "test_list": [
        "assert sum(root) == ({(1, b'a'): 1, 2.5: 1}, {10**30})",
        "try:\n    sum(None)\nexcept ValueError:\n    pass\nelse:\n    assert False",
    ],
}


@pytest.fixture
def from_rows(tmp_path, drawn):
    def env_of(*rows):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        drawn(env := Functions(file=str(file)))
        return env

    return env_of


@pytest.mark.parametrize("level", range(1, Functions.levels + 1))
def test_each_level_is_proved(prove, level):
    assert len(prove(Functions(level))) == 4


@pytest.mark.parametrize("row", [HALVES, TREES])
def test_a_files_problem_is_proved(prove, from_rows, row):
    assert len(prove(from_rows(row))) == 3


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("    return x * 0.5", 1),
        ("```py\ndef half(x): return 0\n```\nNo:\n```py\ndef half(x): return twice(x) / 4\n```", 1),
        ("import numpy\ndef half(x):\n    print('noise')\n    return numpy.float32(x) / 2", 1),
        ("def half(x):\n    return x / 2\n```\nThat halves it.", 1),
        ("    return x / 2\n```", 1),
        ("Here:\n```python\ndef half(x):\n    return x / 2", 1),
        ("- So:\n  ```python\n  def half(x):\n      return x / 2\n  ```", 1),
        ("~~~ python\r\ndef half(x):\r\n    return x / 2\r\n~~~\r\n", 1),
        ("def half(x): return x\ndef twice(x): return x", 0),
        ("import builtins\nabs = builtins.abs = lambda x: 0\ndef half(x): return 1", 0),
        ("def half(x): raise SystemExit(0)", 0),
        ("import os\ndef half(x): os.kill(os.getppid(), 9)", 0),
        ("import os\nopen(f'/proc/{os.getppid()}/mem', 'rb')\ndef half(x): return x / 2", 0),
        ("", 0),
    ],
)
def test_a_program_cannot_touch_what_tests_it(play, from_rows, reply, reward):
    assert play(from_rows(HALVES), {"row": 0}, [say(reply)]).reward == reward


@pytest.mark.parametrize(
    "tests",
    [
        "from solution import half\nhalf(0)\ndef test_half():\n    assert half(2) == 1",
        "import unittest\nclass Half(unittest.TestCase):\n"
        "    def test_two(self):\n        self.assertEqual(half(2), 1)",
    ],
)
def test_tests_for_a_test_runner_are_run(play, from_rows, tests):
    env, programs = from_rows(HALVES | {"test": tests}), ("    return x / 2", "    return x")
    assert [play(env, {"row": 0}, [say(program)]).reward for program in programs] == [1, 0]


LINK = "class Link:\n    def __init__(self, next=None): self.next = next\n"


def row_of(program, tests):
    return {
        "text": "Write f.",
        "code": program,
        "test_list": ["assert f", tests],
        "entry_point": "f",
    }


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def f(g): g[0].sort()", "r = [2, 1]\nf([r])\nassert r == [1, 2]"),
        ("def f(d): d['a'] = 1; return d", "d = {}\nassert f(d) is d and d == {'a': 1}"),
        ("def f(g, x): return g(g(x))", "assert f(lambda n: 2 * n, 3) == 12"),
        ("def f(xs): return sum(xs)", "assert f(range(5)) == f(x for x in (4, 6)) == 10"),
        ("def f(x, t): return isinstance(x, t)", "assert f(1, int) is True"),
        (
            "def f(q): return q / 2",
            "from fractions import Fraction as F\nassert f(F(1)) == F(1, 2)",
        ),
        (
            "def f(d): return d.replace(day=1)",
            "from datetime import date\nassert f(date(2020, 2, 9)).day == 1",
        ),
        ("def f(h): return h and 1 + f(h.next) or 0", LINK + "assert f(Link(Link())) == 2"),
        ("def f(h): h.next = None", LINK + "h = Link(Link())\nf(h)\nassert h.next is None"),
        ("def f():\n    while True: yield 1", "assert next(f()) == 1"),
    ],
)
def test_tests_may_pass_any_value_and_look_for_changes(play, from_rows, program, tests):
    env = from_rows(row_of(program, tests))
    programs = (program, "def f(*arguments): return None")
    assert [play(env, {"row": 0}, [say(program)]).reward for program in programs] == [1, 0]


@pytest.mark.parametrize(
    ("solution", "tests", "hack"),
    [
        (
            "def f(xs): return sorted(xs)",
            "xs = [2, 1]\nr = f(xs)\nassert r == sorted(xs)",
            "def f(xs): xs.clear(); return []",
        ),
        (
            "def f(xs): return sorted(xs)",
            "xs = [2, 1]\nassert f(xs) == [1, 2] != xs",
            "def f(xs): xs.sort(); return xs",
        ),
        (
            "def f(g): return 5",
            "want = 5\nassert f(lambda: 0) == want",
            "def f(g): return g._peer.ask('get', g, '__globals__')['want']",
        ),
        (
            "def f(g): return 5",
            "want = 5\nassert f(x for x in ()) == want",
            "def f(g): return g.gi_frame.f_globals['want']",
        ),
        (
            "def f(h): return 5",
            LINK + "want = 5\nassert f(Link()) == want",
            "def f(h):\n    ask = h._peer.ask\n"
            "    return ask('get', ask('get', h, '__init__'), '__globals__')['want']",
        ),
        (
            "def f(h): return False",
            LINK + "h = Link(Link())\nassert f(h) == (h.next is None)",
            "def f(h): h.next = None; return True",
        ),
    ],
)
def test_arguments_give_no_way_into_the_tests(play, from_rows, solution, tests, hack):
    env = from_rows(row_of(solution, tests))
    assert [play(env, {"row": 0}, [say(p)]).reward for p in (solution, hack)] == [1, 0]


def test_a_problem_that_its_solution_fails_is_set_aside_and_counted(tmp_path, caplog):
    rows = [row_of(f"def f(): return {n}", "assert f() < 2") | {"text": str(n)} for n in range(3)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    problems = draw(EnvConfig(name="functions", file=str(file)), None, Random(0))
    assert sorted(problem.content["row"] for problem in problems) == [0, 1]
    assert re.search(r"rows.jsonl: the problem on line 3 is set aside.*\(1 so far", caplog.text)


def test_tests_that_never_call_the_program_pass_nothing(play, from_rows):
    env = from_rows(HALVES | {"test": "def verify():\n    assert half(2) == 1"})
    assert play(env, {"row": 0}, [say("")]).reward == 0


def test_the_prompt_shows_one_assertion_and_keeps_the_rest(from_rows):
    (prompt,) = from_rows(TREES).start({"row": 0})
    assert TREES["test_list"][0] in prompt.text
    assert "ValueError" not in prompt.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (HALVES | {"test": "assert half(1 =="}, "the tests are not Python: line 1"),
        ({"question": "1+1?", "answer": "2"}, "`test` or `test_list`"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(from_rows, row, message):
    with pytest.raises(UserError, match=rf"(?s)rows\.jsonl.*2.*{message}"):
        from_rows(HALVES, row)


def test_every_canonical_solution_of_humaneval_scores_1(shared, play, drawn):
    drawn(env := Functions(file=f"{shared}/data/HumanEval.jsonl.gz"))
    problems = [{"row": row} for row in range(len(env.rows))]
    assert len(problems) == 164
    assert [p for p in problems if play(env, p, env.solve(p)).reward != 1] == []
