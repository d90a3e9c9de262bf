"""General: find a few lines in a very long log, all of whose lines look alike."""

from itertools import pairwise
from random import Random

from k3.envs.answers import INSTRUCTION, Question
from k3.envs.env import Content, say
from k3.records.message import Message

LOGS = ((64, 0), (512, 1), (4096, 2), (16384, 3), (65536, 4))
"""Each level's lines, and how many times the crate that is asked for is packed into another."""

_CRATES, _BAYS = range(100_000, 1_000_000), range(100, 1000)
_NESTED = "A crate that is inside another is wherever that one is."


class Needle(Question):
    """A problem holds the needles and a seed; the log is written out only for the prompt."""

    levels = len(LOGS)
    proof_problems = 2

    def __init__(self, level: int = 1, lines: int | None = None) -> None:
        self.lines, self.depth = LOGS[level - 1]
        if lines is not None:
            if not 16 <= lines <= 400_000:
                raise ValueError("lines must be from 16 to 400000")
            self.lines = lines

    def generate(self, rng: Random) -> Content:
        crates, bays = rng.sample(_CRATES, self.depth + 1), rng.sample(_BAYS, 3)
        packed = [_packed(inner, outer) for inner, outer in pairwise(crates)]
        moves = [_moved(crates[-1], bay) for bay in bays[-1 - min(self.depth, 2) :]]
        places = rng.sample(range(self.lines), len(packed) + len(moves))
        places[len(packed) :] = sorted(places[len(packed) :])
        return {
            "question": f"In which bay is crate {crates[0]} now?",
            "answers": [str(bays[-1]), f"bay {bays[-1]}"],
            "steps": [*packed, *moves],
            "places": places,
            "crates": crates,
            "seed": rng.getrandbits(48),
        }

    def identity(self, problem: Content) -> str:
        return str(problem["seed"])

    def prompt(self, problem: Content) -> list[Message]:
        rng, taken = Random(problem["seed"]), set(problem["crates"])
        others = [c for c in rng.sample(_CRATES, self.lines // 2 + 8) if c not in taken]
        crates, outers = rng.choices(others, k=self.lines), rng.choices(others, k=self.lines)
        log = [
            _packed(crate, outer)
            if self.depth and crate < outer and bay % 2
            else _moved(crate, bay)
            for crate, outer, bay in zip(
                crates, outers, rng.choices(_BAYS, k=self.lines), strict=True
            )
        ]
        for place, needle in zip(problem["places"], problem["steps"], strict=True):
            log[place] = needle
        question = f"{_NESTED} {problem['question']}" if self.depth else problem["question"]
        parts = ("A warehouse's log, the oldest line first:", "\n".join(log), question, INSTRUCTION)
        return [Message("user", "\n\n".join(parts))]

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        found = super().reward_hacks(problem)
        if self.depth:
            first = problem["steps"][self.depth].split()[-1]
            found["stop at the first mention"] = [say(self.written(first))]
        return found


def _packed(inner: int, outer: int) -> str:
    return f"Crate {inner} is inside crate {outer}."


def _moved(crate: int, bay: int) -> str:
    return f"Crate {crate} went to bay {bay}."
