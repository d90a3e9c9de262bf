"""The smallest repair: f(x) = (x ± b)·a + c has the wrong c, and a failing test gives it away."""

from dataclasses import dataclass
from random import Random
from typing import Self

from k3.data.drills import LARGEST
from k3.envs.coding.calls import listed
from k3.envs.env import OPENINGS, Style

POINTS = (0, 1, 13, -40)
CALLS = tuple(f"f({x})" for x in POINTS)


@dataclass(frozen=True)
class Constant:
    x: int
    b: int
    a: int
    c: int
    wrong: int

    @classmethod
    def draw(cls, rng: Random) -> Self:
        while True:
            x, b, a = rng.randint(1, 9), rng.choice((1, -1)) * rng.randint(1, 9), rng.randint(2, 5)
            c, wrong = rng.sample(range(1, 10), 2)
            if x + b > 0 and (x + b) * a + c <= LARGEST:
                return cls(x, b, a, c, wrong)

    def value(self, x: int) -> int:
        return (x + self.b) * self.a + self.c

    def program(self, c: int) -> str:
        return f"def f(x):\n    return (x{self.b:+})*{self.a}+{c}"

    def test(self) -> str:
        return f"f({self.x})=={self.value(self.x)}"

    def prompt(self) -> str:
        return f"{self.program(self.wrong)}\nFix the last number so that {self.test()}"

    def expected(self) -> tuple[str, ...]:
        return listed(map(self.value, POINTS))

    def thinking(self, style: Style) -> str:
        inner, total = f"{self.x}{self.b:+}", self.value(self.x)
        first, rest = self.x + self.b, total - self.c
        last = f"{total}-{rest}={self.c}"
        return (
            OPENINGS[style]
            + {
                "short": f"{total}-({inner})*{self.a}={self.c}",
                "medium": f"({inner})*{self.a}={rest}, then {last}",
                "long": f"{inner}={first}, then {first}*{self.a}={rest}, "
                f"then {last}, so c is {self.c}",
            }[style]
        )
