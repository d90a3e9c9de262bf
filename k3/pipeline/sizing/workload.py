"""What each stage asks of a model, and how parameters and tokens fall on the ranks."""

from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

from k3.config.compute import Compute, ParallelConfig
from k3.config.model import ModelConfig

Trained = Literal["all", "adapters", "draft"]


@dataclass(frozen=True)
class Workload:
    longest: int
    """Tokens in the longest sequence."""
    trains: Trained | None = None
    """None for a stage that only samples, which runs on one device."""
    steps: int = 0
    tokens: int = 0
    """In one optimiser step."""
    mtp_passes: int = 0
    qat: bool = False
    sampled: int = 0
    """Tokens that the whole stage samples."""
    sequences: int = 0
    """The most that it asks the engine for at once."""
    copies: int = 0
    """Whole models that it samples from."""
    teachers: int = 0
    judges: int = 0
    """Reward models that score its samples."""


# A model's parameters, and the share of them that each rank holds.


@dataclass(frozen=True)
class Count:
    """Parameters, by how they are split and optimised."""

    matrices: int = 0
    experts: int = 0
    """Routed experts. Like `matrices`, they take Muon."""
    tables: int = 0
    """What takes AdamW: the embedding, the head and vectors."""

    def __add__(self, other: "Count") -> "Count":
        return Count(
            self.matrices + other.matrices, self.experts + other.experts, self.tables + other.tables
        )

    @property
    def dense(self) -> int:
        return self.matrices + self.tables

    @property
    def total(self) -> int:
        return self.dense + self.experts


@dataclass(frozen=True)
class Holding:
    """What one rank of the pipeline holds, before the experts are split."""

    position: int
    layers: tuple[int, ...]
    count: Count
    has_head: bool


class Shape:
    def __init__(self, config: ModelConfig) -> None:
        import torch

        from k3.model.k3 import K3
        from k3.model.size import measure

        with torch.device("meta"):
            model = K3(config)

        def count(*prefixes: str) -> Count:
            total = Count()
            for name, size, dimensions in parameters:
                if name.startswith(prefixes):
                    if ".experts." in name:
                        total += Count(experts=size)
                    elif dimensions == 1 or name.startswith(("embed_tokens", "lm_head")):
                        total += Count(tables=size)
                    else:
                        total += Count(matrices=size)
            return total

        parameters = [(name, p.numel(), p.dim()) for name, p in model.named_parameters()]
        self.config, self.size = config, measure(config)
        self.whole = count("")
        self.layers = [count(f"layers.{index}.") for index in range(config.layers)]
        self.embedding = count("embed_tokens.")
        self.vision = count("vision_tower.", "mm_projector.")
        self.head = count("output_attn_res_", "norm.", "lm_head.")
        self.mtp = count("mtp.")
        self._holdings: dict[tuple[int, int], list[Holding]] = {}

    def holdings(self, parallel: ParallelConfig) -> list[Holding]:
        key = parallel.pipeline, parallel.virtual_stages
        if key not in self._holdings:
            self._holdings[key] = [self._holding(parallel, p) for p in range(parallel.pipeline)]
        return self._holdings[key]

    def _holding(self, parallel: ParallelConfig, position: int) -> Holding:
        stages = range(position, parallel.stages, parallel.pipeline)
        layers = tuple(i for stage in stages for i in parallel.layers_of(stage, len(self.layers)))
        count, last = sum((self.layers[i] for i in layers), Count()), parallel.pipeline - 1
        if position == 0:
            count += self.embedding + self.vision
        if position == last:
            count += self.head + self.mtp
            if position and self.config.mtp:
                count += self.embedding
        return Holding(position, layers, count, position == last)


@cache
def shape_of(config: ModelConfig) -> Shape:
    return Shape(config)


# How a step's tokens fall on a site's ranks.


@dataclass(frozen=True)
class TokenSplit:
    batches: int
    """Micro-batches that a rank works through in a step."""
    tokens: int
    """A rank's tokens in one of them."""

    @classmethod
    def of(cls, load: Workload, compute: Compute) -> Self:
        """A sequence is never cut, so a long one makes a micro-batch of its own."""
        parallel, longest = compute.parallel, min(load.longest, load.tokens)
        per_rank = max(longest, -(-load.tokens // (parallel.data * parallel.expert)))
        batches = -(-per_rank // max(longest, compute.micro_batch_tokens))
        # A pipeline gets a micro-batch for each of its ranks, if there are sequences enough.
        batches = max(batches, min(parallel.pipeline, per_rank // longest))
        return cls(batches, -(-max(longest, per_rank // batches) // parallel.context))
