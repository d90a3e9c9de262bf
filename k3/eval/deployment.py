"""What MXFP4 changes, and what a draft gains."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from k3.config.compute import Compute
from k3.eval.evaluator import EvalSet, LoadedModel
from k3.eval.keys import DRAFT_SPEED, QUANTIZATION_LOSS
from k3.eval.statistics import aim, ratio, share
from k3.infer.builtin import score
from k3.infer.engine import Completion, Engine, Request, Sampling
from k3.model import K3, Quantization
from k3.records.batch import Example, Trajectory, micro_batches
from k3.records.results import Finding
from k3.rl.rollout import Player

# How much a draft gains, measured by really decoding with it.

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


def _play(exams: Sequence[EvalSet], player: Player, temperature: float) -> list[Trajectory]:
    seeded = ((exam.assignments("max"), exam.seed("max")) for exam in exams)
    return [t for assignments, seed in seeded for t in player.play(assignments, seed, temperature)]


def _speed(name: str, played: Sequence[Trajectory]) -> Finding:
    return ratio("draft", name, [sum(t.sampled) for t in played], [t.passes for t in played])


def draft_findings(
    exams: Sequence[EvalSet], drafted: LoadedModel, untuned: LoadedModel | None, depth: int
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


# What packing the experts changes.

LOGIT_TOKENS = 1024


def largest_logit_difference(a: K3, b: K3, examples: Sequence[Example]) -> float:
    largest = []
    with a.frozen(), b.frozen():
        for batch in micro_batches(examples, LOGIT_TOKENS):
            ours, theirs = (m.lm_head(m(batch.to(m.device)).hidden) for m in (a, b))
            largest.append(float((ours - theirs).abs().max()))
    return float(np.max(largest))


def quantization_findings(
    packed: K3, unpacked: K3, examples: Sequence[Example], compute: Compute
) -> list[Finding]:
    """`unpacked` holds the master weights; full precision is those with no rounding at all."""
    trained = unpacked.precision
    difference = largest_logit_difference(packed, unpacked, examples)
    unpacked.quantize(Quantization())
    with packed.frozen(), unpacked.frozen():
        rounded, full = (
            np.array([-scores.sum() for scores in score(model, compute, examples, 1.0)])
            for model in (packed, unpacked)
        )
    unpacked.quantize(trained)
    tokens = [len(e.tokens) - 1 if e.weights is None else e.weights.sum() for e in examples]
    against = "the QAT model" if trained.weights else "a model that had no QAT"
    change = Finding("quantize", f"largest logit change from {against}", difference, len(examples))
    lost = ratio("quantize", "that loss, less full precision's", rounded - full, tokens)
    return [
        aim(change, "<=", 0) if trained.weights else change,
        ratio("quantize", "loss on demonstrations, nats a token", rounded, tokens),
        replace(lost, key=QUANTIZATION_LOSS),
    ]
