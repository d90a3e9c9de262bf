import json

import pytest

from k3.envs.coding.functions import Functions
from k3.envs.env import say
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
