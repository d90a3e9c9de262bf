"""Write a function from its form and one example, to pass hidden tests."""

from random import Random

from k3.envs.coding.calls import listed, program_in, results
from k3.envs.coding.cheats import cheats
from k3.envs.env import OPENINGS, Content, Env, Step, Style
from k3.envs.turns import say
from k3.records.message import Message

POINTS = ((0, 0), (1, 0), (0, 1), (13, -7), (-40, 29))
CALLS = tuple(f"f({x},{y})" for x, y in POINTS)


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
        found = results(self.sandbox_config, program_in(reply.text, "f"), CALLS)
        return Step(reward=float(found == listed(_value(self.state, *at) for at in POINTS)))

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
        return [say(program, OPENINGS[style] + thinking[style])]

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        x, y = problem["x"], problem["y"]
        programs = cheats("f", {f"f({x},{y})": _value(problem, x, y)})
        return {name: [say(program)] for name, program in programs.items()}


def _form(problem: Content) -> str:
    return f"{problem['a']}*x{'+' if problem['sign'] > 0 else '-'}y"


def _value(problem: Content, x: int, y: int) -> int:
    return int(problem["a"] * x + problem["sign"] * y + problem["c"])
