"""A `transformers` model's needs, from its config.json. Only ZeRO spreads it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from k3.config.compute import Compute, ParallelConfig
from k3.config.site import Hardware
from k3.errors import UserError
from k3.pipeline.sizing.cost import OVERLAP, StepTime, Traffic, zero_traffic
from k3.pipeline.sizing.memory import (
    BACKWARD_GATHERS,
    BF16,
    FP32,
    REDUCED_GRADIENTS,
    ZERO_BUCKET,
    Memory,
    Weights,
    activation_size,
    head_workspace,
    muon_workspace,
)
from k3.pipeline.sizing.workload import TokenSplit, Workload

STREAMS = 10
"""Vectors of the hidden size that a layer keeps of a token: its norms, q, k, v and their sums."""
MLP_VECTORS = 4
"""Likewise of the MLP's own size: the gate before and after its activation, up, and the product."""
EXPERT_VECTORS = 3
"""Of the hidden size, for each expert that a token goes to: its input, output and weighted one."""


class PublishedSizing:
    def __init__(self, folder: Path) -> None:
        from k3.checkpoint import published  # Workflows compile without torch.
        from k3.model.hf_weights import decoder_layers

        module = published.meta_module(folder)
        config = module.config.get_text_config()
        self.total, self.active = published.parameter_counts(folder)
        self.parameters = {"total": self.total, "active": self.active, "mtp": 0, "vision": 0}
        self.layers, self.hidden_size = int(config.num_hidden_layers), int(config.hidden_size)
        self.vocab_size = int(config.vocab_size)
        heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or self.hidden_size // heads
        self.kv_size = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
        self.top_k = getattr(config, "num_experts_per_tok", None) or 0
        # Architectures name their MLP's size in many ways, and the parameters tell it in one.
        body = max(0, self.active - self.vocab_size * self.hidden_size) // self.layers
        attention = self.hidden_size * (2 * heads * head_dim + self.kv_size)
        self.mlp_size = max(0, body - attention) // (3 * self.hidden_size)

        shapes = [
            [w.shape for w in layer.parameters() if w.dim() > 1] for layer in decoder_layers(module)
        ]
        sizes = [sum(shape.numel() for shape in layer) for layer in shapes]
        self.matrices, self.largest_layer = sum(sizes), max(sizes)
        self.largest_tensor = FP32 * max(weight.numel() for weight in module.parameters())
        self.sides = sum(s[:-2].numel() * (s[-2] + s[-1]) for layer in shapes for s in layer)
        """The parameters of adapters of rank 1 on all matrices."""

    def objection(self, parallel: ParallelConfig) -> str | None:
        from k3.checkpoint.hub import require_data_parallel

        try:
            require_data_parallel(parallel)
        except UserError as error:
            return str(error)
        return None

    def meshes(self, ranks: int, *, exactly: bool) -> Iterator[dict[str, int]]:
        yield {"data": ranks, "expert": 1, "context": 1, "pipeline": 1}

    def flops_per_token(self, context: int) -> float:
        return 6 * self.active + 6 * self.layers * self.hidden_size * context

    def weights(self, load: Workload, compute: Compute, *, frozen: bool) -> Weights:
        """What QAT rounds is gathered in fp32, and so is kept in it."""
        p, sharded = compute.parallel, self.matrices * compute.parallel.fsdp
        size = BF16 if compute.precision == "bf16" and not load.qat else FP32
        master = FP32 if load.trains == "all" and not frozen else size
        adapters = 0 if frozen else self._adapters(load)
        halved = self.matrices * (adapters > 0 and not p.fsdp and size == BF16)
        whole = self.total - sharded - halved
        changed = self.matrices * (not p.fsdp and (load.qat or adapters > 0))
        return Weights(
            kept=FP32 * (whole + adapters) + BF16 * halved + master * sharded // p.ranks,
            layer=size * self.largest_layer * p.fsdp,
            fetched=size * sharded * (p.ranks - 1) // p.ranks,
            cast=FP32 * changed + BF16 * whole * (activation_size(compute) == BF16),
        )

    def resting(self, load: Workload, compute: Compute) -> Memory:
        own = FP32 * self._trained(load) // compute.parallel.ranks
        kept = self.weights(load, compute, frozen=False).kept
        return Memory(kept, optimizer=2 * own - self._takes_muon(load, compute))

    def training(self, load: Workload, compute: Compute) -> Iterator[Memory]:
        p, weights = compute.parallel, self.weights(load, compute, frozen=False)
        always, trained = self.resting(load, compute), self._trained(load)
        sharded = self.matrices * (p.fsdp and load.trains == "all")
        own, whole = FP32 * trained // p.ranks, trained - sharded
        kept = own if p.zero == 2 else FP32 * (whole + sharded // p.ranks)
        # ZeRO reduces through a bucket, and then lays its shard out in one piece.
        reducing = FP32 * (whole // p.ranks + min(ZERO_BUCKET, whole)) * (p.ranks > 1)
        muon = muon_workspace(self._takes_muon(load, compute), p)
        yield replace(always, gradients=kept + reducing, workspace=muon)
        split = TokenSplit.of(load, compute)
        gathered = BACKWARD_GATHERS * weights.layer
        gathered += REDUCED_GRADIENTS * FP32 * self.largest_layer * (sharded > 0)
        head = head_workspace(self.vocab_size, split.tokens, compute)
        yield replace(
            always,
            gradients=kept * (split.batches > 1),
            activations=self._activations(load, compute, split.tokens),
            workspace=head + FP32 * self.vocab_size * self.hidden_size + gathered,
        )
        if gathered:
            yield replace(always, gradients=kept, workspace=gathered)

    def cache_bytes(self, sequences: int, tokens: int) -> int:
        return FP32 * tokens * self.layers * self.kv_size

    def pass_bytes(self, compute: Compute) -> int:
        streams = STREAMS + EXPERT_VECTORS * self.top_k
        return activation_size(compute) * (streams * self.hidden_size + MLP_VECTORS * self.mlp_size)

    def vllm_bytes(self, load: Workload) -> int:
        return BF16 * self.total

    def vllm_cache(self, tokens: int, devices: int) -> int:
        return BF16 * tokens * self.layers * self.kv_size // devices

    def traffic(self, load: Workload, compute: Compute) -> Traffic:
        others = 1 - 1 / compute.parallel.ranks
        if load.trains is None:
            return Traffic()
        trained = self._trained(load)
        return Traffic(round(zero_traffic(self.matrices * others, trained * others, load, compute)))

    def step(self, load: Workload, compute: Compute, hardware: Hardware, peak: float) -> StepTime:
        assert load.trains
        p, forward = compute.parallel, self.flops_per_token(load.longest) / 3
        passes = {"all": 3 + p.recompute, "adapters": 2 + p.recompute, "draft": 1}[load.trains]
        split = TokenSplit.of(load, compute)
        flops = (passes + (load.teachers > 0)) * forward * split.batches * split.tokens
        computing = flops / (peak * hardware.training_share)
        rate = hardware.network_gb_per_second if p.nodes > 1 else hardware.link_gb_per_second
        sending = self.traffic(load, compute).total / 1e9 / rate
        hidden = min(computing, OVERLAP["zero 3"] * sending * p.fsdp)
        return StepTime(computing, sending - hidden, hidden)

    def _trained(self, load: Workload) -> int:
        """A draft is too small to count."""
        return self.total if load.trains == "all" else self._adapters(load)

    def _takes_muon(self, load: Workload, compute: Compute) -> int:
        """A rank's bytes of such weights."""
        matrices = 0 if load.adamw else min(self._trained(load), self.matrices)
        return FP32 * matrices // compute.parallel.ranks

    def _adapters(self, load: Workload) -> int:
        return load.lora.rank * self.sides if load.lora else 0

    def _activations(self, load: Workload, compute: Compute, tokens: int) -> int:
        """A layer also keeps its weights, if autocast or QAT has made them anew."""
        layer, p = tokens * self.pass_bytes(compute), compute.parallel
        if load.trains == "draft":
            return load.mtp_passes * layer
        is_cast = activation_size(compute) == BF16 and not p.fsdp
        layer += activation_size(compute) * self.largest_layer * (is_cast or load.qat)
        if p.recompute:
            return layer + self.layers * tokens * FP32 * self.hidden_size
        return self.layers * layer
