"""Coding: write a function from its form and one example, to pass hidden tests."""

import functools
import json
import re
from random import Random

from k3.config.sandbox import SandboxConfig
from k3.envs.env import OPENINGS, Content, Env, Step, Style
from k3.records.message import Message
from k3.sandbox import Limits, open_sandbox

CALLS = ((0, 0), (1, 0), (0, 1), (13, -7), (-40, 29))

# The program is given the inputs alone. Its results are compared out here, as JSON, so neither an
# early exit nor an object that equals everything can pass.
_HARNESS = """
import json
scope = {{}}
exec({program!r}, scope)
print()
print(json.dumps([scope["f"](*call) for call in {calls!r}]))
"""
_FENCED = re.compile(r"```(?:python|py)?\n(.*?)```", re.DOTALL)


@functools.lru_cache(maxsize=4096)
def results(program: str) -> str:
    """What `f` returns on the hidden calls, as JSON; empty if the program fails."""
    execution = open_sandbox(SandboxConfig(), limits=Limits(2, 10, 2**28, 1), nano=True).run(
        ["python", "-S", "-c", _HARNESS.format(program=program, calls=CALLS)]
    )
    return (
        execution.stdout.decode(errors="replace").rstrip().rpartition("\n")[2]
        if execution.succeeded
        else ""
    )


class LinearFunction(Env):
    """f(x, y) = a·x ± y + c, where the example determines c."""

    def generate(self, rng: Random) -> Content:
        a, x, sign = rng.randint(2, 5), rng.randint(1, 6), rng.choice((1, -1))
        y = rng.randint(1, 9 if sign > 0 else min(9, a * x))
        return {"a": a, "sign": sign, "c": rng.randint(1, 9), "x": x, "y": y}

    def prompt(self, problem: Content) -> list[Message]:
        x, y = problem["x"], problem["y"]
        example = f"f({x},{y})=={_value(problem, x, y)}"
        return [Message("user", f"Write f(x,y)={_form(problem)}+c so that {example}")]

    def step(self, reply: Message) -> Step:
        fenced = _FENCED.search(reply.text)
        expected = json.dumps([_value(self.state, *call) for call in CALLS])
        return Step(reward=float(results(fenced[1] if fenced else reply.text) == expected))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        a, c, x, y = (problem[key] for key in "acxy")
        total = _value(problem, x, y)
        term, rest = f"{problem['sign'] * y:+}", total - c
        thinking = {
            "short": f"{total}-({a}*{x}{term})={c}",
            "medium": f"{a}*{x}{term}={rest}, then {total}-{rest}={c}",
            "long": f"{a}*{x}={a * x}, then {a * x}{term}={rest}, "
            f"then {total}-{rest}={c}, so c is {c}",
        }
        program = f"def f(x,y):\n    return {_form(problem)}+{c}"
        return [Message("assistant", program, thinking=OPENINGS[style] + thinking[style])]


def _form(problem: Content) -> str:
    return f"{problem['a']}*x{'+' if problem['sign'] > 0 else '-'}y"


def _value(problem: Content, x: int, y: int) -> int:
    return int(problem["a"] * x + problem["sign"] * y + problem["c"])
