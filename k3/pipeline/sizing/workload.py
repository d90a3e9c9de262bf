"""What each stage asks of a model, and how parameters and tokens fall on the ranks."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

from k3.config.compute import Compute, ParallelConfig
from k3.config.model import LoRAConfig, ModelConfig

Trained = Literal["all", "adapters", "draft"]


@dataclass(frozen=True)
class Workload:
    longest: int
    """Tokens in the longest sequence."""
    trains: Trained | None = None
    """None for a stage that only runs its models."""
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
    """Models that it samples from."""
    teachers: int = 0
    judges: int = 0
    """Frozen models that score its samples throughout: a reward model, and KL's reference."""
    replays: bool = False
    """Whether the starting model labels text before training."""
    lora: LoRAConfig | None = None
    adamw: bool = False
    """Whether matrices take it too, in place of Muon."""
    packed: bool = False
    """Whether the models that it reads are stored as MXFP4."""
    masters: bool = False
    """Whether it needs the weights of those that QAT rounds, and not just their MXFP4."""
    packs: bool = False
    """Whether it holds the packed model beside the one that it was made from."""
    separable: bool = False
    """Whether a site's separate samplers work for it."""
    stale: bool = False
    """Whether they may do so while it trains."""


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


@dataclass(frozen=True, eq=False)
class Holding:
    """What one rank of the pipeline holds, before the experts are split."""

    position: int
    layers: tuple[int, ...]
    count: Count
    has_head: bool
    projections: int
    """Of `count.matrices`, those that ZeRO-3 can shard, and that can be frozen in bf16."""


class Shape:
    def __init__(self, config: ModelConfig) -> None:
        import torch

        from k3.model.basic import Linear
        from k3.model.k3 import K3, is_matrix
        from k3.model.lora import OWNERS
        from k3.model.size import measure

        with torch.device("meta"):
            model = K3(config.model_copy(update={"mtp": True}))

        def count(*prefixes: str) -> Count:
            total = Count()
            for name, size, takes_muon in parameters:
                if name.startswith(prefixes):
                    if ".experts." in name:
                        total += Count(experts=size)
                    elif not takes_muon:
                        total += Count(tables=size)
                    else:
                        total += Count(matrices=size)
            return total

        parameters = [(name, p.numel(), is_matrix(name, p)) for name, p in model.named_parameters()]
        self.config, self.size = config, measure(config)
        self.layers = [count(f"layers.{index}.") for index in range(config.layers)]
        self.embedding = count("embed_tokens.")
        self.vision = count("vision_tower.", "mm_projector.")
        self.head = count("output_attn_res_", "norm.", "lm_head.")
        self.draft = count("mtp.")
        self.mtp = self.draft if config.mtp else Count()
        self.whole = sum(self.layers, self.embedding + self.vision + self.head + self.mtp)
        self.sparse_layers = sum(layer.experts > 0 for layer in self.layers)
        self.expert = self.draft.experts // config.moe.experts
        router = config.moe.experts * config.width
        self.projections = [c.matrices - router * (c.experts > 0) for c in self.layers]
        """Of each layer: what ZeRO-3 shards, besides the experts."""
        kinds = [(layer, config.uses_mla(index)) for index, layer in enumerate(self.layers)]
        self.alike = [kinds.index(kind) for kind in kinds]
        """For each layer, the first of its kind."""
        self.kinds = set(self.alike)

        def sides(layer: torch.nn.Module) -> Counter[str]:
            found: Counter[str] = Counter()
            for name, module in layer.named_modules():
                target = OWNERS.get(name.rpartition(".")[0].rpartition(".")[2])
                if target and (target == "experts" or isinstance(module, Linear)):
                    size = module.get_parameter("weight").shape
                    found[target] += size[:-2].numel() * (size[-2] + size[-1])
            return found

        assert model.mtp
        self._sides = [*map(sides, model.layers), sides(model.mtp) if config.mtp else Counter()]
        self.adapters = cache(self._adapters)
        self._holdings: dict[tuple[int, int], list[Holding]] = {}

    def _adapters(self, lora: LoRAConfig, held: Holding) -> Count:
        layers = [*held.layers, *[-1] * held.has_head]
        sizes = {t: lora.rank * sum(self._sides[i][t] for i in layers) for t in set(lora.targets)}
        experts = sizes.pop("experts", 0)
        return Count(sum(sizes.values()), experts)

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
        return Holding(
            position, layers, count, position == last, sum(self.projections[i] for i in layers)
        )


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
