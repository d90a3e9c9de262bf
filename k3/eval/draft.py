"""How much a draft gains, measured by really decoding with it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from k3.eval.exam import Exam, Examinee
from k3.eval.intervals import aim, ratio, share
from k3.eval.keys import DRAFT_SPEED
from k3.infer import Completion, Engine, Request, Sampling
from k3.records.finding import Finding
from k3.records.trajectory import Trajectory
from k3.rl.rollout import Player

TOKENS_A_PASS = 2.0


class Watched:
    """An engine that notes how many tokens each pass adds to each reply."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.strides: dict[int, list[int]] = defaultdict(list)
        self._lengths: dict[int, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def submit(self, request: Request, sampling: Sampling) -> int:
        ticket = self.engine.submit(request, sampling)
        self._lengths[ticket] = 0
        return ticket

    def step(self) -> dict[int, Completion]:
        done = self.engine.step()
        for ticket, known in list(self._lengths.items()):
            if ticket in done:
                added = len(done[ticket].tokens) - self._lengths.pop(ticket)
            else:
                added = len(self.engine.peek(ticket, known).tokens)
                self._lengths[ticket] += added
            if added:
                self.strides[ticket].append(added)
        return done


def acceptance(replies: Sequence[Sequence[int]], depth: int) -> tuple[Finding, ...]:
    """From each reply's strides. A stride of m says that m − 1 guesses stood, and the next fell.

    A reply's first token comes without a guess, and its last would end the pass whatever the guess.
    """
    findings = []
    for place in range(1, depth + 1):
        stood = np.array([sum(m > place for m in strides[1:]) for strides in replies])
        tried = stood + [strides[1:-1].count(place) for strides in replies]
        if not tried.any():
            break
        own = tried > 0
        findings.append(
            ratio("draft", f"guess {place} stands", stood[own], tried[own], percent=True)
        )
    return tuple(findings)


def _play(exams: Sequence[Exam], player: Player, temperature: float) -> list[Trajectory]:
    seeded = ((exam.assignments("max"), exam.seed("max")) for exam in exams)
    return [t for assignments, seed in seeded for t in player.play(assignments, seed, temperature)]


def _speed(name: str, played: Sequence[Trajectory]) -> Finding:
    return ratio("draft", name, [sum(t.sampled) for t in played], [t.passes for t in played])


def draft_findings(
    exams: Sequence[Exam], drafted: Examinee, untuned: Examinee | None, depth: int
) -> tuple[list[Finding], tuple[Finding, ...]]:
    """The table's rows, and the acceptance of each guess."""
    with drafted.playing(depth) as player:
        watched = Watched(player.engine)
        played = _play(exams, replace(player, engine=cast(Engine, watched)), 1.0)
        speculative = _play(exams, player, 0)
    with drafted.playing() as player:
        same = [
            a.tokens == b.tokens for a, b in zip(_play(exams, player, 0), speculative, strict=True)
        ]
    speed = replace(_speed("tokens a target pass", played), key=DRAFT_SPEED)
    findings = [aim(speed, ">=", TOKENS_A_PASS)]
    if untuned and untuned.model.mtp:
        with untuned.playing(depth) as player:
            before = _speed("tokens a target pass, untuned MTP layer", _play(exams, player, 1.0))
        findings = [aim(findings[0], ">", before.value), before]
    findings.append(aim(share("draft", "greedy output unchanged by it", same), ">=", 1))
    return findings, acceptance(list(watched.strides.values()), depth)
