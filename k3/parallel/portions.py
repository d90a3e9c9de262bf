"""Deals a step's examples out to the ranks."""

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from k3.model import K3
from k3.parallel.fragment import fragment
from k3.parallel.share import mesh_of
from k3.records.batch import Batch, Example, joined_runs, micro_batches, positions


@dataclass(frozen=True)
class Portion:
    batch: Batch
    counts: bool = True
    """False where it is another rank's work too, done only to keep in step with the others."""


def portions(model: K3, examples: Sequence[Example], tokens: int) -> list[Portion]:
    """This rank's micro-batches, out of examples that all ranks have. Each rank gets as many."""
    mesh = mesh_of(model)
    if mesh.world.size == 1:
        return [Portion(batch) for batch in micro_batches(examples, tokens)]
    _require_same(model, examples)
    if not examples:
        return []
    runs = sorted(joined_runs(examples), key=positions, reverse=True)
    lanes = mesh.config.data * mesh.config.expert
    # A pipeline needs a batch for each of its ranks to be busy.
    rounds = max(mesh.pipeline.size, -(-positions(examples) // (lanes * tokens)))
    rounds = min(rounds, -(-len(runs) // lanes))
    while (groups := _level(runs, rounds * lanes, tokens)) is None:
        rounds += 1

    own = []
    for group in groups[mesh.lane :: lanes]:
        batch, counts = Batch.pack(group or runs[-1]), bool(group)
        if len(batch.tokens) < mesh.context.size:
            counts &= mesh.context.rank == 0
        elif mesh.context.size > 1:
            batch = fragment(batch, mesh.context, model.config)
        own.append(Portion(batch, counts))
    return own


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


def _require_same(model: K3, examples: Sequence[Example]) -> None:
    """Ranks that disagree would train on the wrong examples, or wait for each other for ever."""
    digest = len(examples)
    for example in examples:
        digest = zlib.crc32(np.asarray(example.tokens, np.int64).tobytes(), digest)
    extremes = mesh_of(model).world.max(torch.tensor([digest, -digest], device=model.device))
    if extremes.sum():
        raise RuntimeError("the ranks were given different examples for one step")
