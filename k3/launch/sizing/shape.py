"""A model's parameters, and the share of them that each rank holds."""

from dataclasses import dataclass
from functools import cache

from k3.config.model import ModelConfig
from k3.config.parallel import ParallelConfig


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
