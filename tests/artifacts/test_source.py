import sys

import pytest

from k3.errors import UserError
from k3.records.source import code_of

PLUG_IN = {
    "lab/__init__.py": "raise SystemExit('imported')",
    "lab/env.py": "import json, neighbour\nfrom . import near\ndef f(): import lab.deep.far",
    "lab/near.py": "from k3.errors import UserError\nSCRIPT = 'child.py'",
    "lab/child.py": "NAME = 'k3.seeds:derive'",
    "lab/deep/far.py": "import lab.env",
    "lab/deep/cpu.cpp": "",
    "lab/deep/notes.txt": "",
    "lab/unused.py": "",
    "neighbour.py": "",
}
REWARDS = '''
"""Ours."""
from math import floor as rounded
import helpers
from helpers import scale
from k3.envs import tool

LIMIT = 3
TABLE = {}

def register(function):
    TABLE[function.__name__] = function

@register
def entry():
    return 10

@tool
def look():
    """Looks around."""

def polite(text):
    """Scores a text."""
    return rounded(scale(_count(text)) + helpers.offset())  # Whole points.

def _count(text):
    return min(LIMIT, len(text))

def other(text):
    return helpers.unrelated() + 7
'''
HELPERS = "def scale(x): return 2 * x\ndef offset(): return 5\ndef unrelated(): return 9\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_the_code_is_all_that_a_module_can_reach_and_nothing_is_imported(write):
    write(PLUG_IN)
    reached = PLUG_IN.keys() - {"lab/unused.py", "lab/deep/notes.txt"}
    assert code_of(["lab.env"]).files.keys() == reached | {"k3/errors.py", "k3/seeds.py"}
    assert "lab" not in sys.modules


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("# Whole points.", "# Rounded down.", False),
        ("Scores a text.", "Rates it.", False),
        ('"""Ours."""', "\n\n", False),
        ("min(LIMIT, len(text))", "min(\n LIMIT,\n len(text),\n)", False),
        ("+ 7", "+ 8", False),
        ("return 9", "return 1", False),
        ("min(", "max(", True),
        ("LIMIT = 3", "LIMIT = 4", True),
        ("import floor", "import ceil", True),
        ("2 * x", "3 * x", True),
        ("return 5", "return 6", True),
        ("return 10", "return 11", True),
        ("Looks around.", "Looks up.", True),
    ],
)
def test_an_edit_changes_the_digest_only_if_it_could_change_the_result(write, old, new, changes):
    files = {"ours.py": REWARDS, "helpers.py": HELPERS}
    write(files)
    before = code_of(["ours:polite"]).digest
    assert sum(old in text for text in files.values()) == 1
    write({name: text.replace(old, new) for name, text in files.items()})
    assert (code_of(["ours:polite"]).digest != before) == changes


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("def f(name): return globals()[name]()\ndef g(): return 1", {}),
        ("def f():\n 'Adds 1.'", {"documented": ["ours:f"]}),
        ("def f():\n 'Adds 1.'\n return f.__doc__", {}),
        ("from helpers import *\ndef f(): return 2", {}),
    ],
)
def test_what_is_reached_without_being_named_counts_too(write, text, options):
    files = {"ours.py": text, "helpers.py": "def g(): return 1"}
    write(files)
    before = code_of(["ours:f"], **options).digest
    write({name: own.replace("1", "3") for name, own in files.items()})
    assert code_of(["ours:f"], **options).digest != before


def test_a_module_that_does_not_parse_is_refused_by_its_line(write):
    write({"ours.py": "x = 1\ndef f(:"})
    with pytest.raises(UserError, match=r"ours\.py:2: "):
        code_of(["ours:f"])
