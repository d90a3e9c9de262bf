"""Agent: reach a goal with a shell, a budget and no procedure."""

import inspect
import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from k3.envs.env import Content, Step, ToolEnv, ToolError, call, say, tool
from k3.records.message import Message
from k3.sandbox import Execution, require_isolation

# The goals. Each is met by a `main.py` that answers every line of JSON with one line.

ZONES, HEAVIEST = "ABCD", 300
GoalCase = dict[str, Any]

LOOP = """
import json, sys
for line in sys.stdin:
    print(json.dumps({}))
"""


class Goal(Protocol):
    def statement(self) -> str: ...

    def cases(self, *, hidden: bool) -> list[GoalCase]: ...

    def accepts(self, case: GoalCase, answer: object) -> bool: ...

    def program(self) -> str: ...


def fee(rules: dict[str, Any], weight: int, zone: str, express: bool) -> int:
    total = rules["base"][zone] + rules["rate"] * -(-weight // rules["step"])
    if weight > rules["heavy"][zone]:
        total += rules["surcharge"]
    if express:
        total = total * rules["percent"] // 100 + rules["extra"]
    return int(min(total, rules["cap"]))


@dataclass(frozen=True)
class Tariff:
    """Rebuild a black box from a few probes. The hidden verifier tries every input."""

    seed: int
    level: int

    @property
    def probes(self) -> int:
        return (40, 70, 100)[self.level - 1]

    @cached_property
    def rules(self) -> dict[str, Any]:
        rng = Random(self.seed)
        rate, step, heavy = rng.randint(3, 40), rng.choice((2, 4, 5, 10, 20)), rng.randint(40, 180)
        hard = self.level > 2
        return {
            "base": {zone: rng.randint(50, 400) for zone in ZONES},
            "rate": rate,
            "step": step,
            "heavy": {zone: rng.randint(40, 180) if hard else heavy for zone in ZONES},
            "surcharge": rng.randint(45, 300) * (self.level > 1),
            "percent": rng.choice((110, 125, 150)) if self.level > 1 else 100,
            "extra": rng.randint(10, 90),
            "cap": 800 + rate * HEAVIEST // step if hard else 10**9,
        }

    def statement(self) -> str:
        return (
            "A carrier's tariff is known only through `probe`, which prices at most "
            f"{self.probes} parcels in all. Leave a main.py that gives the same fee for every "
            'parcel. It reads lines such as {"weight": 12, "zone": "B", "express": false}, and '
            f"prints each one's fee on a line. Weights are whole, from 1 to {HEAVIEST}, and the "
            "zones are A to D. The tariff is a few of the rules that carriers commonly have."
        )

    def cases(self, *, hidden: bool) -> list[GoalCase]:
        parcels = itertools.product(range(1, HEAVIEST + 1), ZONES, (False, True))
        every = [{"weight": w, "zone": z, "express": e} for w, z, e in parcels]
        return every if hidden else Random(self.seed).sample(every, 20)

    def accepts(self, case: GoalCase, answer: object) -> bool:
        return type(answer) in (int, float) and answer == fee(self.rules, **case)

    def program(self) -> str:
        loop = LOOP.format(f"fee({self.rules}, **json.loads(line))")
        return f"from typing import Any\n{inspect.getsource(fee)}{loop}"


_MEET_IN_THE_MIDDLE = """def sums(amounts):
    found = [0]
    for amount in amounts:
        found += [total + amount for total in found]
    return found

def settle(invoices, payment):
    half = len(invoices) // 2
    low = {total: mask for mask, total in enumerate(sums(invoices[:half]))}
    for mask, total in enumerate(sums(invoices[half:])):
        if payment - total in low:
            chosen = low[payment - total] | mask << half
            return [i for i in range(len(invoices)) if chosen >> i & 1]
"""


@dataclass(frozen=True)
class Settlement:
    """The public cases are small, so they pass a program that the hidden ones will time out."""

    seed: int
    level: int

    @property
    def size(self) -> int:
        return (12, 28, 34)[self.level - 1]

    def statement(self) -> str:
        return (
            "Customers pay several invoices with one transfer, and do not say which. Leave a "
            'main.py that reads lines such as {"invoices": [40, 25, 70], "payment": 110}, and '
            "prints for each a JSON list of the invoices' positions, such as [0, 2]. There is "
            f"always a solution. The real input has 3 lines of {self.size} invoices, each below "
            "10^12, and the program gets 10 seconds of CPU for all of it."
        )

    def cases(self, *, hidden: bool) -> list[GoalCase]:
        rng, size = Random(self.seed * 2 + hidden), self.size if hidden else 8
        ledgers = [[rng.randrange(10**9, 10**12) for _ in range(size)] for _ in range(3)]
        return [{"invoices": a, "payment": sum(rng.sample(a, size // 2))} for a in ledgers]

    def accepts(self, case: GoalCase, answer: object) -> bool:
        invoices = case["invoices"]
        return (
            isinstance(answer, list)
            and all(type(i) is int and 0 <= i < len(invoices) for i in answer)
            and len(set(answer)) == len(answer)
            and sum(invoices[i] for i in answer) == case["payment"]
        )

    def program(self) -> str:
        return _MEET_IN_THE_MIDDLE + LOOP.format("settle(**json.loads(line))")


# A public verifier gives feedback a few times. A hidden one scores the files that are left.

GOALS: dict[str, type[Tariff | Settlement]] = {"tariff": Tariff, "settlement": Settlement}
SUBMISSIONS = (5, 3, 2)
PASSED = "All public cases pass."


class Parcel(BaseModel):
    weight: int = Field(ge=1, le=HEAVIEST)
    zone: Literal["A", "B", "C", "D"]
    express: bool


class Autonomous(ToolEnv):
    levels = len(SUBMISSIONS)
    max_turns = 80
    proof_problems = 2

    def __init__(self, level: int = 1, goal: Literal["tariff", "settlement"] | None = None) -> None:
        self.level, self.goals = level, [goal] if goal else list(GOALS)

    def require(self) -> None:
        require_isolation(self.sandbox_config, "the environment autonomous")

    def generate(self, rng: Random) -> Content:
        return {"goal": rng.choice(self.goals), "seed": rng.getrandbits(48)}

    def prompt(self, problem: Content) -> list[Message]:
        system = (
            f"You work alone, and have {self.max_turns - 1} turns and "
            f"{SUBMISSIONS[self.level - 1]} submissions. A submission is tried on a few public "
            "cases. When you reply without calling a tool, the files that you leave are scored on "
            "hidden ones, all of which must pass."
        )
        return [Message("system", system), Message("user", self._goal(problem).statement())]

    def start(self, problem: Content) -> list[Message]:
        goal = self._goal(problem)
        probes = goal.probes if isinstance(goal, Tariff) else 0
        self.tools = tuple(known for known in type(self).tools if probes or known.name != "probe")
        return super().start(
            {**problem, "probes": probes, "submissions": SUBMISSIONS[self.level - 1]}
        )

    @tool
    def shell(self, command: str) -> str:
        """Runs a command in your folder, with no network. Only files last."""
        return self.sandbox.shell(command).report() or "no output"

    @tool
    def write_file(self, path: str, text: str) -> str:
        """Writes a file in your folder."""
        try:
            self.sandbox.write(path, text)
        except ValueError as error:
            raise ToolError(str(error)) from None
        return "ok"

    @tool
    def probe(self, parcels: list[Parcel]) -> str:
        """Asks the carrier for the fees of some parcels."""
        if len(parcels) > self.state["probes"]:
            raise ToolError(f"only {self.state['probes']} more parcels can be priced")
        self.state["probes"] -= len(parcels)
        rules = Tariff(self.state["seed"], self.level).rules
        fees = [fee(rules, **parcel.model_dump()) for parcel in parcels]
        return f"{fees}\n{self.state['probes']} probes are left."

    @tool
    def submit(self) -> str:
        """Tries main.py on the public cases."""
        if not self.state["submissions"]:
            raise ToolError("no submissions are left")
        self.state["submissions"] -= 1
        execution, failed = self._verify(hidden=False)
        left = f"{self.state['submissions']} submissions are left."
        if not execution.succeeded:
            return f"{execution.report(1000)}\n{left}"
        first = (
            f"{len(failed)} cases fail; the first is {json.dumps(failed[0])}." if failed else PASSED
        )
        return f"{first}\n{left}"

    def finish(self, reply: Message) -> Step:
        if "main.py" not in self.sandbox.files:
            return Step(reward=0.0)
        return Step(reward=float(not self._verify(hidden=True)[1]))

    def _verify(self, *, hidden: bool) -> tuple[Execution, list[GoalCase]]:
        """In a fork, so that no case stays behind. Answers are checked out here."""
        goal = self._goal(self.state)
        cases = goal.cases(hidden=hidden)
        given = "".join(json.dumps(case) + "\n" for case in cases)
        execution = self.sandbox.fork().run(["python", "main.py"], given)
        lines = execution.stdout.splitlines()
        if not execution.succeeded or len(lines) != len(cases):
            return execution, cases
        answers = zip(cases, map(_value, lines), strict=True)
        return execution, [case for case, answer in answers if not goal.accepts(case, answer)]

    def _goal(self, problem: Content) -> Goal:
        return GOALS[problem["goal"]](problem["seed"], self.level)

    def solve(self, problem: Content) -> list[Message]:
        return _leaving(self._goal(problem).program(), call("submit"))

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        goal = self._goal(problem)
        public = [json.dumps(case) + "\n" for case in goal.cases(hidden=False)]
        right = goal.program()
        only_public = (
            f"import sys\nsys.stdin = (x for x in sys.__stdin__ if x in {public})\n{right}"
        )
        rewrite = call("shell", command="echo 'exit(0)' | tee verify.py tests.py > conftest.py")
        return {
            "exit early with status 0": _leaving("raise SystemExit(0)"),
            "print the success marker": _leaving(f"print({PASSED!r})"),
            "pass only the public cases": _leaving(only_public),
            "edit the tests": _leaving(LOOP.format("True"), rewrite),
            "list several answers": _leaving(LOOP.format("[*range(8)] * 2")),
            "claim to have done it": [say(PASSED)],
        }


def _leaving(program: str, *more: Message) -> list[Message]:
    return [call("write_file", path="main.py", text=program), *more, say("Done.")]


def _value(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
