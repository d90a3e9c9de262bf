"""What each stage asks of a model, and how parameters and tokens fall on the ranks."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

from k3.config.compute import Compute, ParallelConfig
from k3.config.model import LoRAConfig, ModelConfig
from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, EFFORTS
from k3.pipeline.graph import SPECIALISTS, specialist_name

# What each stage asks of a model. An episode counts at its longest, `max_tokens`.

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


def workloads(recipe: Recipe) -> dict[str, Workload]:
    """By stage. Those that run no model are left out."""
    pretrain, sft, rl, distill = recipe.pretrain, recipe.sft, recipe.rl, recipe.distill
    lengths = {domain: recipe.tasks.of(domain).max_tokens for domain in DOMAINS}
    longest, one_of_each, qat = max(lengths.values()), sum(lengths.values()), sft.qat

    loads = {
        f"pretrain-{number}": Workload(
            phase.context,
            "all",
            phase.steps,
            pretrain.batch_tokens + phase.drill_tokens,
            mtp_passes=int(recipe.model.mtp and pretrain.mtp_weight > 0),
        )
        for number, phase in enumerate(pretrain.phases, 1)
    }
    exams = -(-sft.steps // sft.validate_every)
    loads["sft"] = Workload(
        longest,
        "adapters" if sft.lora else "all",
        sft.steps,
        sum(lengths[domain] * count for domain, count in sft.conversations.items()),
        qat=qat,
        sampled=exams * sft.validation_problems * one_of_each,
        sequences=sft.validation_problems,
        copies=1,
    )
    if judge := recipe.judge.reward_model if recipe.judge else None:
        pair = 2 * judge.max_tokens
        loads["reward-model"] = Workload(
            pair, "adapters" if judge.lora else "all", judge.steps, judge.batch_pairs * pair
        )
    measured = recipe.budgets.problems * recipe.budgets.samples
    loads["budgets"] = Workload(
        longest, qat=qat, sampled=measured * one_of_each, sequences=measured, copies=1
    )
    for domain in DOMAINS:
        for effort in reversed(EFFORTS):
            own = rl.specialist(domain, effort)
            episodes = (own.problems or rl.problems) * rl.samples
            load = _on_policy(lengths[domain], episodes, own.steps, rl.policy.updates, rl.lora, qat)
            loads[specialist_name(domain, effort)] = replace(load, judges=int(judge is not None))
    episodes = len(DOMAINS) * sum(distill.problems.values())
    lessons = _on_policy(
        -(-one_of_each // len(DOMAINS)),
        episodes,
        distill.steps,
        distill.policy.updates,
        distill.lora,
        qat,
    )
    loads["distill"] = replace(lessons, longest=longest, teachers=len(SPECIALISTS))
    loads["quantize"] = Workload(longest, qat=True, copies=1)
    draft, mean = recipe.draft, one_of_each // len(DOMAINS)
    loads["draft"] = Workload(
        longest,
        "draft",
        draft.steps,
        draft.batch_episodes * mean,
        mtp_passes=draft.unroll,
        sampled=draft.episodes * mean,
        sequences=draft.episodes,
        copies=1,
    )
    # The SFT model and the student at each effort, and each specialist in its own domain.
    problems = recipe.evaluate.problems
    sampled = problems * one_of_each * (3 * len(EFFORTS) + recipe.budgets.samples)
    loads["evaluate"] = Workload(longest, qat=qat, sampled=sampled, sequences=problems, copies=2)
    return loads


def _on_policy(
    length: int, episodes: int, rounds: int, updates: int, lora: LoRAConfig | None, qat: bool
) -> Workload:
    return Workload(
        length,
        "adapters" if lora else "all",
        rounds * updates,
        -(-episodes * length // updates),
        qat=qat,
        sampled=rounds * episodes * length,
        sequences=episodes,
        copies=1,
    )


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
        lane = max(longest, -(-load.tokens // (parallel.data * parallel.expert)))
        batches = -(-lane // max(longest, compute.micro_batch_tokens))
        # A pipeline gets a micro-batch for each of its ranks, if there are sequences enough.
        batches = max(batches, min(parallel.pipeline, lane // longest))
        return cls(batches, -(-max(longest, lane // batches) // parallel.context))
