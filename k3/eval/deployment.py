"""What MXFP4 changes, and what a draft gains."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from k3.config.tasks import Effort
from k3.eval.evaluator import EpisodeResult, EvalSet, LoadedModel
from k3.eval.plan import DRAFT_SPEED
from k3.eval.statistics import Values, ratio, share
from k3.eval.text import HEAD_TOKENS, own_batches
from k3.infer.engine import Completion, Engine, Request, Sampling
from k3.model import Quantization
from k3.model.causal import CausalLM
from k3.model.device import autocast
from k3.records.batch import Batch, Example, Trajectory
from k3.records.results import Finding
from k3.rl.rollout import Player

LOGIT_TOKENS = 1024
FEW_EXAMPLES = 4


def largest_logit_difference(a: CausalLM, b: CausalLM, examples: Sequence[Example]) -> float:
    largest = []
    with a.frozen(), b.frozen():
        for batch in own_batches(a, examples, LOGIT_TOKENS):
            rows = (m(batch).hidden.split(HEAD_TOKENS) for m in (a, b))
            for ours, theirs in zip(*rows, strict=True):
                largest.append(float((a.lm_head(ours) - b.lm_head(theirs)).abs().max()))
        return float(np.max(list(chain(*a.mesh.world.gather(largest)))))


@dataclass(frozen=True)
class Rounding:
    """What rounding costs on each example, in nats over the tokens that carry a loss."""

    kl: Values
    """KL(full precision ‖ rounded)"""
    full_loss: Values
    rounded_loss: Values
    tokens: Values

    @classmethod
    def of(
        cls, full: LoadedModel, examples: Sequence[Example], *rounded: CausalLM | Quantization
    ) -> list["Rounding"]:
        """`full`'s master weights, against other models or against themselves, plainly rounded."""
        model, trained, found = full.model, full.model.precision, []
        batches = own_batches(model, examples, LOGIT_TOKENS)
        with autocast(full.compute):
            model.quantize(Quantization())
            exact = _hidden(model, batches)
            for how in rounded:
                model.quantize(how if isinstance(how, Quantization) else trained)
                other = model if isinstance(how, Quantization) else how
                triples = zip(batches, exact, _hidden(other, batches), strict=True)
                sums = [own for b, x, y in triples for own in _costs(b, (model, x), (other, y))]
                shares = full.ranks.gather([own.numpy() for own in sums])
                found.append(cls(*np.stack(list(chain(*shares)), 1)))
        model.quantize(trained)
        return found


def _hidden(model: CausalLM, batches: Sequence[Batch]) -> list[Tensor]:
    with model.frozen():
        hidden = [model(batch).hidden for batch in batches]
        # Other ranks' tokens pass through this rank's experts, which must not be requantised yet.
        model.mesh.world.wait()
    return hidden


@torch.no_grad()
def _costs(batch: Batch, *sides: tuple[CausalLM, Tensor]) -> Iterator[Tensor]:
    """`Rounding`'s four fields, for each sequence."""
    costs = batch.weights.new_zeros(4, len(batch.weights))
    for rows in batch.weights.nonzero()[:, 0].split(HEAD_TOKENS):
        p, q = (model.lm_head(hidden[rows]).float().log_softmax(1) for model, hidden in sides)
        losses = (-side.gather(1, batch.targets[rows, None])[:, 0] for side in (p, q))
        costs[:, rows] = torch.stack([(p.exp() * (p - q)).sum(1), *losses, batch.weights[rows]])
    for own in costs.double().cpu().split(batch.cu_seqlens.diff().tolist(), 1):
        yield own.sum(1)


def logit_change(packed: CausalLM, unpacked: CausalLM, examples: Sequence[Example]) -> Finding:
    """After QAT it proves that nothing changed. Otherwise all does, and a few examples show it."""
    against = "the QAT model" if unpacked.precision.weights else "a model that had no QAT"
    examples = examples if unpacked.precision.weights else examples[:FEW_EXAMPLES]
    difference = largest_logit_difference(packed, unpacked, examples)
    measure = f"largest logit change from {against}"
    return Finding("quantize", measure, difference, len(examples), key="quantize/logit_change")


def rounding_findings(packed: Rounding, plain: Mapping[str, Rounding]) -> list[Finding]:
    """`plain` holds the cost of rounding a model that had no QAT, by its stage, if there is one."""
    lost, tokens = packed.rounded_loss - packed.full_loss, packed.tokens
    rows = {
        "packed_loss": ("loss on demonstrations, nats a token", packed.rounded_loss, tokens),
        "loss": ("that loss, less full precision's", lost, tokens),
        "kl": ("KL from full precision, nats a token", packed.kl, tokens),
    }
    for stage, own in plain.items():
        rows["kl_rounded"] = (f"KL of plain rounding, of {stage}", own.kl, own.tokens)
        rows["kl_ratio"] = ("KL over plain rounding's", packed.kl, own.kl)
    return [replace(ratio("quantize", *row), key=f"quantize/{key}") for key, row in rows.items()]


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


def draft_findings(
    eval_sets: Sequence[tuple[EvalSet, Effort | None]],
    drafted: LoadedModel,
    depth: int,
    temperature: float,
    plain: Sequence[EpisodeResult],
) -> tuple[list[Finding], tuple[Finding, ...]]:
    """The table's rows and the acceptance of each guess, from really decoding with the draft.

    `plain` are the greedy episodes of the same problems without it.
    """
    with drafted.playing(depth) as player:
        watched = Watched(player.engine)
        played = _play(eval_sets, replace(player, engine=cast(Engine, watched)), temperature)
        speculative = _play(eval_sets, player, 0) if temperature else played
    pairs = zip(plain, speculative, strict=True)
    same = share("draft", "greedy output unchanged by it", [a.tokens == b.tokens for a, b in pairs])
    findings = [_speed(DRAFT_SPEED, "", played), replace(same, key="draft/unchanged")]
    # In an order that no division among ranks changes, since the interval resamples by position.
    strides = sorted(chain(*drafted.ranks.gather(list(watched.strides.values()))))
    return findings, acceptance(strides, depth)


def untuned_draft(
    eval_sets: Sequence[tuple[EvalSet, Effort | None]],
    untuned: LoadedModel,
    depth: int,
    temperature: float,
) -> Finding:
    """K3's MTP layer as pretraining left it."""
    with untuned.playing(depth) as player:
        played = _play(eval_sets, player, temperature)
    return _speed("draft/untuned", ", untuned MTP layer", played)


def _play(
    eval_sets: Sequence[tuple[EvalSet, Effort | None]], player: Player, temperature: float
) -> list[Trajectory]:
    seeded = ((own.assignments(effort), own.seed(effort)) for own, effort in eval_sets)
    return [t for assignments, seed in seeded for t in player.play(assignments, seed, temperature)]


def _speed(key: str, note: str, played: Sequence[Trajectory]) -> Finding:
    tokens, passes = [sum(t.sampled) for t in played], [t.passes for t in played]
    return replace(ratio("draft", f"tokens a target pass{note}", tokens, passes), key=key)
