"""Which rank trains on which of a step's examples, and in which micro-batch."""

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise

import numpy as np
import torch

from k3.model import K3, CausalLM
from k3.model.parallel.context import fragment
from k3.model.parallel.shard import Shard
from k3.records.batch import Batch, Example, joined_runs, micro_batches, positions

CPU_ACTIVATIONS = 2**31
"""Bytes that a published model's micro-batch may take on a CPU, where a larger one is no faster."""
ACTIVATION_BYTES = 96
"""What a layer keeps for the backward pass, for each number of its input: about 24 in fp32."""


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    counts: bool = True
    """False where it is another rank's work too, done only to keep in step with the others."""


def rank_micro_batches(
    model: CausalLM, examples: Sequence[Example], tokens: int, *, by_prompt: bool = False
) -> list[MicroBatch]:
    """This rank's micro-batches, out of examples that all ranks have. Each rank gets as many.

    With `by_prompt`, neighbours with one prompt stay together where that leaves no rank idle.
    """
    mesh = model.mesh
    if mesh.world.size == 1:
        return [MicroBatch(batch) for batch in micro_batches(examples, tokens)]
    _require_same(model, examples)
    if not examples:
        return []
    ranks, runs = mesh.config.data * mesh.config.expert, joined_runs(examples)
    if by_prompt:
        runs = _by_prompt(runs, min(tokens, positions(examples) // ranks))
    runs.sort(key=positions, reverse=True)
    # A pipeline needs a batch for each of its ranks to be busy.
    count = max(mesh.pipeline.size, -(-positions(examples) // (ranks * tokens)))
    count = min(count, -(-len(runs) // ranks))
    while (groups := _level(runs, count * ranks, tokens)) is None:
        count += 1

    own = []
    for group in groups[mesh.data_rank :: ranks]:
        batch, counts = Batch.pack(group or runs[-1]), bool(group)
        if len(batch.tokens) < mesh.context.size:
            counts &= mesh.context.rank == 0
        elif mesh.context.size > 1 and isinstance(model, Shard):
            batch = fragment(batch, mesh.context, model.config)
        own.append(MicroBatch(batch, counts))
    return own


def _by_prompt(runs: list[list[Example]], tokens: int) -> list[list[Example]]:
    """Merges neighbours that start alike, up to their first weighted token."""

    def prompt(example: Example) -> list[int]:
        length = 0 if example.weights is None else int((example.weights != 0).argmax())
        return list(example.tokens[:length])

    merged = [runs[0]]
    for run in runs[1:]:
        last, own = merged[-1], prompt(run[0])
        if own and own == prompt(last[-1]) and positions(last) + positions(run) <= tokens:
            last += run
        else:
            merged.append(run)
    return merged


def _level(runs: list[list[Example]], count: int, tokens: int) -> list[list[Example]] | None:
    """Puts each run, the longest first, in the smallest group. None if one would overflow."""
    groups: list[list[Example]] = [[] for _ in range(count)]
    sizes = [(0, index) for index in range(count)]
    for run in runs:
        (size, index), length = sizes[0], positions(run)
        if size and size + length > tokens:
            return None
        groups[index] += run
        heapq.heapreplace(sizes, (size + length, index))
    return groups


def _require_same(model: CausalLM, examples: Sequence[Example]) -> None:
    """Ranks that disagree would train on the wrong examples, or wait for each other for ever."""
    digest = len(examples)
    for example in examples:
        digest = zlib.crc32(np.asarray(example.tokens, np.int64).tobytes(), digest)
    extremes = model.mesh.world.max(torch.tensor([digest, -digest], device=model.device))
    if extremes.sum():
        raise RuntimeError("the ranks were given different examples for one step")


def own_micro_batches(
    model: CausalLM, examples: Sequence[Example], tokens: int, share: bool
) -> list[MicroBatch]:
    if not isinstance(model, K3) and model.device.type == "cpu":
        token_bytes = ACTIVATION_BYTES * len(model.layers) * model.hidden_size
        tokens = min(tokens, max(512, CPU_ACTIVATIONS // token_bytes))
    if getattr(model, "packs", False) and model.mesh.world.size == 1:
        return [MicroBatch(Batch.pack(own)) for own in pack_by_prompt(examples, tokens)]
    return rank_micro_batches(model, examples, tokens, by_prompt=share)


def pack_by_prompt(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """In order, counting a shared prefix once. Only a group that fits in no batch is divided."""
    batches: list[list[Example]] = [[]]
    size = 0

    def added(more: Sequence[Example]) -> int:
        neighbours = pairwise([*batches[-1][-1:], *more])
        return positions(more) - sum(_shared(before, own) for before, own in neighbours)

    for _, grouped in groupby(joined_runs(examples), lambda run: _prompt(run[0])):
        runs = list(grouped)
        for index, run in enumerate(runs):
            if batches[-1] and size + added(run if index else list(chain(*runs))) > tokens:
                batches.append([])
                size = 0
            size += added(run)
            batches[-1] += run
    return [batch for batch in batches if batch]


def _prompt(example: Example) -> list[int]:
    length = 0 if example.weights is None else int((example.weights != 0).argmax())
    return list(example.tokens[: length + 1])


def _shared(before: Example, own: Example) -> int:
    """As `SharedPrefixes` counts: a sequence always computes its last position."""
    most = max(0, min(len(before.tokens) - 1, len(own.tokens) - 2))
    return int(np.equal(before.tokens[:most], own.tokens[:most]).cumprod().sum())
