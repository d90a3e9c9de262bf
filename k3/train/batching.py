"""Which rank trains on which of a step's examples, and in which micro-batch.

Every rank deals the micro-batches alike, from a summary of each example. So the examples may be
scattered: each then travels once, from the rank that has it to those that train on it.
"""

import heapq
import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from k3.model import K3, CausalLM
from k3.model.parallel.context import fragment
from k3.model.parallel.mesh import Mesh, RankGroup, RowCounts, all_to_all
from k3.model.parallel.shard import Shard
from k3.records.batch import Batch, Example, joined_runs, micro_batches, positions

CPU_ACTIVATIONS = 2**31
"""Bytes that a published model's micro-batch may take on a CPU, where a larger one is no faster."""
ACTIVATION_BYTES = 96
"""What a layer keeps for the backward pass, for each number of its input: about 24 in fp32."""


class ExampleSummary(NamedTuple):
    """What all ranks know of an example."""

    positions: int
    joined: bool
    prompt: int
    """A digest of the tokens before its first weighted position; 0 if there are none."""
    weight: float
    """The sum of its tokens' weights."""
    responses: float
    """The largest of them: in RL, how many responses it stands for."""

    @classmethod
    def of(cls, example: Example) -> Self:
        length, weights = len(example.tokens) - 1, example.weights
        if weights is None or not length:
            return cls(length, example.joined, 0, length, 1)
        prompt = np.asarray(example.tokens[: (weights != 0).argmax()], np.int64)
        digest = zlib.crc32(prompt.tobytes())
        return cls(length, example.joined, digest, float(weights.sum()), float(weights.max()))


@dataclass(frozen=True)
class Scattered:
    """A step's examples, each of which only one rank has."""

    summaries: Sequence[ExampleSummary]
    """Of all of them, in the step's order."""
    own: Mapping[int, Example]
    """This rank's, by their places in that order."""

    @classmethod
    def of(cls, examples: Iterable[tuple[ExampleSummary, Example | None]]) -> Self:
        """None stands for another rank's example."""
        listed = list(examples)
        own = {place: example for place, (_, example) in enumerate(listed) if example}
        return cls([summary for summary, _ in listed], own)


Examples = Sequence[Example] | Scattered
"""A sequence must be the same on every rank."""


def summaries(examples: Examples) -> Sequence[ExampleSummary]:
    return (
        examples.summaries
        if isinstance(examples, Scattered)
        else list(map(ExampleSummary.of, examples))
    )


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    counts: bool = True
    """False where it is another rank's work too, done only to keep in step with the others."""


def own_micro_batches(
    model: CausalLM, examples: Examples, tokens: int, by_prompt: bool
) -> list[MicroBatch]:
    """All ranks call this together, and each gets as many.

    With `by_prompt`, neighbours with one prompt stay together where that leaves no rank idle.
    """
    mesh = model.mesh
    if not isinstance(model, K3) and model.device.type == "cpu":
        token_bytes = ACTIVATION_BYTES * len(model.layers) * model.hidden_size
        tokens = min(tokens, max(512, CPU_ACTIVATIONS // token_bytes))
    if mesh.world.size == 1:
        every = list(examples.own.values()) if isinstance(examples, Scattered) else examples
        if getattr(model, "packs", False):
            return [MicroBatch(Batch.pack(own)) for own in pack_by_prompt(every, tokens)]
        return [MicroBatch(batch) for batch in micro_batches(every, tokens)]

    dealt = _deal(summaries(examples), mesh, tokens, by_prompt)
    held: Mapping[int, Example]
    if isinstance(examples, Scattered):
        held = _deliver(examples.own, dealt, mesh)
    else:
        _require_same(model, examples)
        held = dict(enumerate(examples))
    own = []
    for places, counts in dealt[mesh.data_rank]:
        batch = Batch.pack([held[place] for place in places])
        if len(batch.tokens) < mesh.context.size:
            counts &= mesh.context.rank == 0
        elif mesh.context.size > 1 and isinstance(model, Shard):
            batch = fragment(batch, mesh.context, model.config)
        own.append(MicroBatch(batch, counts))
    return own


@dataclass
class _Run:
    """Examples that share a micro-batch, by their places."""

    places: list[int]
    positions: int = 0

    def extend(self, other: "_Run") -> None:
        self.places += other.places
        self.positions += other.positions


_Dealt = list[list[tuple[list[int], bool]]]
"""For each data rank, its micro-batches: the places of their examples, and whether they count."""


def _deal(examples: Sequence[ExampleSummary], mesh: Mesh, tokens: int, by_prompt: bool) -> _Dealt:
    ranks, total = mesh.config.data * mesh.config.expert, sum(e.positions for e in examples)
    runs: list[_Run] = []
    for place, example in enumerate(examples):
        if not (runs and example.joined):
            runs.append(_Run([]))
        runs[-1].extend(_Run([place], example.positions))
    if by_prompt:
        runs = _by_prompt(runs, examples, min(tokens, total // ranks))
    runs.sort(key=lambda run: run.positions, reverse=True)
    # A pipeline needs a batch for each of its ranks to be busy.
    count = max(mesh.pipeline.size, -(-total // (ranks * tokens)))
    count = min(count, -(-len(runs) // ranks))
    while (groups := _level(runs, count * ranks, tokens)) is None:
        count += 1
    return [
        [(group or runs[-1].places, bool(group)) for group in groups[rank::ranks]]
        for rank in range(ranks)
    ]


def _by_prompt(runs: list[_Run], examples: Sequence[ExampleSummary], tokens: int) -> list[_Run]:
    """Merges neighbours that start alike."""
    merged = runs[:1]
    for run in runs[1:]:
        last, own = merged[-1], examples[run.places[0]].prompt
        alike = own and own == examples[last.places[-1]].prompt
        if alike and last.positions + run.positions <= tokens:
            last.extend(run)
        else:
            merged.append(run)
    return merged


def _level(runs: list[_Run], count: int, tokens: int) -> list[list[int]] | None:
    """Puts each run, the longest first, in the smallest group. None if one would overflow."""
    groups: list[list[int]] = [[] for _ in range(count)]
    sizes = [(0, index) for index in range(count)]
    for run in runs:
        size, index = sizes[0]
        if size and size + run.positions > tokens:
            return None
        groups[index] += run.places
        heapq.heapreplace(sizes, (size + run.positions, index))
    return groups


def _deliver(own: Mapping[int, Example], dealt: _Dealt, mesh: Mesh) -> dict[int, Example]:
    """The ranks of a pipeline or a context work on the same examples, so each gets those."""
    parcels = [
        pickle.dumps({p: own[p] for places, _ in batches for p in places if p in own})
        for batches in dealt
    ]
    received = _all_to_all(mesh.world, [parcels[to] for to in mesh.world.gather(mesh.data_rank)])
    return {place: e for parcel in received for place, e in pickle.loads(parcel).items()}


def _all_to_all(world: RankGroup, parcels: Sequence[bytes]) -> list[bytes]:
    """Sends a parcel to each rank, and returns one from each."""
    sent, ones = [len(parcel) for parcel in parcels], [1] * world.size
    sizes = all_to_all(world, torch.tensor(sent), RowCounts(ones, ones)).tolist()
    outgoing = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
    incoming = all_to_all(world, outgoing, RowCounts(sent, sizes))
    return [part.numpy().tobytes() for part in incoming.split(sizes)]


def _require_same(model: CausalLM, examples: Sequence[Example]) -> None:
    """Ranks that disagree would train on the wrong examples, or wait for each other for ever."""
    digest = len(examples)
    for example in examples:
        digest = zlib.crc32(np.asarray(example.tokens, np.int64).tobytes(), digest)
    extremes = model.mesh.world.max(torch.tensor([digest, -digest], device=model.device))
    if extremes.sum():
        raise RuntimeError("the ranks were given different examples for one step")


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
