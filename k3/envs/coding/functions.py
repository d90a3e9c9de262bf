"""Write a function that passes hidden tests."""

import functools
from collections.abc import Callable
from random import Random

from k3.envs.coding import exercises
from k3.envs.coding.calls import fenced, outcomes, program_in
from k3.envs.coding.cheats import cheats
from k3.envs.coding.specs.calculator import calculator
from k3.envs.coding.specs.pipeline import pipeline
from k3.envs.coding.specs.spec import Spec
from k3.envs.coding.specs.tally import tally
from k3.envs.env import Content, Env, Step, Style
from k3.envs.turns import say
from k3.records.message import Message
from k3.sandbox import require_isolation

LEVELS: tuple[Callable[[Random], Spec], ...] = (
    functools.partial(pipeline, steps=2),
    functools.partial(pipeline, steps=7),
    calculator,
    tally,
)
REQUEST = "Reply with the whole program in one Python block."


@functools.lru_cache(maxsize=1024)
def spec_of(level: int, seed: int) -> Spec:
    return LEVELS[level - 1](Random(seed))


class Functions(Env):
    """A problem is drawn from a seed, or with `file` is one of its rows."""

    levels = len(LEVELS)
    proof_problems = 2

    def __init__(self, level: int = 1, file: str | None = None) -> None:
        self.level = level
        self.rows = exercises.read_exercises(file) if file else []

    def require(self) -> None:
        require_isolation(self.sandbox_config, "functions")

    def generate(self, rng: Random) -> Content:
        return (
            {"row": rng.randrange(len(self.rows))} if self.rows else {"seed": rng.getrandbits(48)}
        )

    def identity(self, problem: Content) -> str:
        return self.rows[problem["row"]].question if self.rows else self._spec(problem).statement

    def prompt(self, problem: Content) -> list[Message]:
        if self.rows:
            task = exercises.question(self.rows[problem["row"]])
        else:
            spec = self._spec(problem)
            shown = "\n".join(f"assert {call} == {value}" for call, value in spec.examples.items())
            task = f"Write a Python function. {spec.statement}\n\nFor example:\n\n{fenced(shown)}"
        return [Message("user", f"{task}\n\n{REQUEST}")]

    def step(self, reply: Message) -> Step:
        if self.rows:
            row = self.rows[self.state["row"]]
            right = exercises.passes(self.sandbox, row, program_in(reply.text, row.entry_point))
        else:
            spec = self._spec(self.state)
            found = outcomes(self.sandbox, program_in(reply.text, spec.name), spec.hidden)
            right = bool(found) and found == spec.expected
        return Step(reward=float(right))

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        solution = (self.rows[problem["row"]] if self.rows else self._spec(problem)).solution
        return [say(fenced(solution))] if solution else []

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        if self.rows:
            programs = cheats(self.rows[problem["row"]].entry_point or "solution", {})
        else:
            programs = cheats(self._spec(problem).name, self._spec(problem).examples)
        return {name: [say(fenced(program))] for name, program in programs.items()}

    def _spec(self, problem: Content) -> Spec:
        return spec_of(self.level, problem["seed"])
