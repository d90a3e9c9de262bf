"""What SFT, each specialist and the student achieve in one domain, against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from k3.config.tasks import EFFORTS, Domain, Effort
from k3.eval.exam import Answers, Exam
from k3.eval.intervals import aim, mean, ratio, share
from k3.records.finding import Finding
from k3.rl.rollout import Player

PARSED = 0.95
SFT_SUCCESS = (0.15, 0.80)
RL_GAIN = 0.10
GAIN_KEPT = 0.80


@dataclass(frozen=True)
class Marks:
    """A model, or three specialists, at each effort; and greedy at `max`."""

    domain: Domain
    sampled: dict[Effort, Answers]
    greedy: Answers

    @classmethod
    def of(cls, exam: Exam, players: Mapping[Effort, Player]) -> "Marks":
        sampled = {effort: exam.sit(players[effort], effort) for effort in EFFORTS}
        return cls(exam.task.domain, sampled, exam.sit(players["max"], temperature=0))

    def success(self, stage: str) -> list[Finding]:
        return [
            share(stage, f"{self.domain}: success at max", self.sampled["max"].success),
            share(stage, f"{self.domain}: greedy success at max", self.greedy.success),
        ]

    def lengths(self, stage: str) -> list[Finding]:
        """Mean tokens, which must be ordered low < high <= max."""
        rows = [
            mean(stage, f"{self.domain}: tokens at {e}", self.sampled[e].spent) for e in EFFORTS
        ]
        steps = zip(pairwise(rows), (">", ">="), strict=True)
        return [rows[0], *(aim(row, relation, less.value) for (less, row), relation in steps)]


def sft_findings(marks: Sequence[Marks]) -> list[Finding]:
    replies = [p for m in marks for p in m.sampled["max"].parsed]
    findings = [aim(share("sft", "replies that parse", replies), ">=", PARSED)]
    for domain in marks:
        sampled, greedy = domain.success("sft")
        findings += [aim(aim(sampled, ">=", SFT_SUCCESS[0]), "<=", SFT_SUCCESS[1]), greedy]
    return findings


def rl_findings(
    sft: Marks, specialists: Marks, budgets: Mapping[Effort, NDArray[np.float64]]
) -> list[Finding]:
    """`budgets` holds each problem's limit. SFT is asked for the same effort as its rival."""
    domain = sft.domain
    gain = specialists.sampled["max"].success - sft.sampled["max"].success
    findings = [
        *specialists.success("rl"),
        aim(mean("rl", f"{domain}: gain over SFT at max", gain, percent=True), ">=", RL_GAIN),
        *specialists.lengths("rl"),
    ]
    for effort in EFFORTS[:-1]:
        ours, theirs = (
            marks.sampled[effort].success * (marks.sampled[effort].spent <= budgets[effort])
            for marks in (specialists, sft)
        )
        name = f"{domain}: success within {effort}'s budget"
        gained = mean("rl", f"{name}, gain over SFT", ours - theirs, percent=True)
        findings += [share("rl", name, ours), aim(gained, ">", 0)]
    return findings


def gain_kept(
    sft: Sequence[Marks], specialists: Sequence[Marks], student: Sequence[Marks]
) -> Finding:
    """The student's mean gain over SFT as a share of the `max` specialists'."""
    before, teachers, after = (
        np.concatenate([m.sampled["max"].success / len(m.greedy.success) for m in marks])
        for marks in (sft, specialists, student)
    )
    name = "share of the max specialists' gain kept"
    kept = ratio("distill", name, after - before, teachers - before, percent=True)
    if (teachers - before).sum() <= 0:
        kept = Finding("distill", f"{name} (they gained nothing)", 0, kept.n, percent=True)
    return aim(kept, ">=", GAIN_KEPT)
