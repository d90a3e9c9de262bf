"""The goals. Each is met by a `main.py` that answers every line of JSON with one line."""

import inspect
import itertools
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Protocol

ZONES, HEAVIEST = "ABCD", 300
Case = dict[str, Any]

LOOP = """
import json, sys
for line in sys.stdin:
    print(json.dumps({}))
"""


class Goal(Protocol):
    def statement(self) -> str: ...

    def cases(self, *, hidden: bool) -> list[Case]: ...

    def accepts(self, case: Case, answer: object) -> bool: ...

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

    def cases(self, *, hidden: bool) -> list[Case]:
        parcels = itertools.product(range(1, HEAVIEST + 1), ZONES, (False, True))
        every = [{"weight": w, "zone": z, "express": e} for w, z, e in parcels]
        return every if hidden else Random(self.seed).sample(every, 20)

    def accepts(self, case: Case, answer: object) -> bool:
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

    def cases(self, *, hidden: bool) -> list[Case]:
        rng, size = Random(self.seed * 2 + hidden), self.size if hidden else 8
        ledgers = [[rng.randrange(10**9, 10**12) for _ in range(size)] for _ in range(3)]
        return [{"invoices": a, "payment": sum(rng.sample(a, size // 2))} for a in ledgers]

    def accepts(self, case: Case, answer: object) -> bool:
        invoices = case["invoices"]
        return (
            isinstance(answer, list)
            and all(type(i) is int and 0 <= i < len(invoices) for i in answer)
            and len(set(answer)) == len(answer)
            and sum(invoices[i] for i in answer) == case["payment"]
        )

    def program(self) -> str:
        return _MEET_IN_THE_MIDDLE + LOOP.format("settle(**json.loads(line))")
