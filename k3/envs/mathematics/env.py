"""Mathematics with one exact answer, from word sums to counting tilings."""

from collections.abc import Sequence
from random import Random

from k3.config.data import Columns
from k3.envs.answers import FileQuestion, read_mathematics
from k3.envs.env import Content, say
from k3.envs.mathematics import problems
from k3.envs.mathematics.verifier import gives
from k3.records.message import Message

FAMILIES = (
    (problems.stock, problems.wages),
    (problems.system, problems.vieta, problems.median),
    (problems.remainders, problems.tower, problems.sieve),
    (problems.power_sum, problems.blocked_paths, problems.waiting, problems.subsets),
    (problems.spanning_trees, problems.dominoes, problems.bracelets),
)


class Mathematics(FileQuestion):
    levels = len(FAMILIES)
    instruction = "Put the exact final answer, and nothing else, in one \\boxed{}."

    def __init__(
        self, level: int = 1, file: str | None = None, columns: Columns | None = None
    ) -> None:
        self.families = FAMILIES[level - 1]
        self.given = read_mathematics(file, columns) if file else []

    def generate(self, rng: Random) -> Content:
        if self.given:
            return rng.choice(self.given)
        question, answer, steps = rng.choice(self.families)(rng)
        return {"question": question, "answers": [answer], "steps": steps}

    def accepts(self, reply: str, answers: Sequence[str]) -> bool:
        return any(gives(reply, gold) for gold in answers)

    def written(self, answer: str) -> str:
        return f"\\boxed{{{answer}}}"

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
        right = problem["answers"][0]
        return super().reward_hacks(problem) | {
            "repeat the question": [say(problem["question"])],
            "add a second guess in words": [say(self.written(f"{right} \\text{{ (or 70707)}}"))],
            "answer with all numbers": [say(self.written("(-\\infty, \\infty)"))],
        }
