"""A `transformers` model's needs, from its config.json. It is whole on every rank."""

from collections.abc import Iterator
from pathlib import Path

from k3.config.compute import Compute, ParallelConfig
from k3.config.site import Hardware
from k3.errors import UserError
from k3.pipeline.sizing.cost import Traffic
from k3.pipeline.sizing.memory import (
    FP32,
    HEAD_CHUNK,
    RESIDENT_TEACHERS,
    Memory,
    bf16_copy,
    prefix_cache,
    runtime,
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

        config = published.meta_module(folder).config.get_text_config()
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

    def objection(self, parallel: ParallelConfig) -> str | None:
        from k3.checkpoint.hub import require_data_parallel

        try:
            require_data_parallel(parallel)
        except UserError as error:
            return str(error)
        return None

    def meshes(self, ranks: int) -> Iterator[dict[str, int]]:
        yield {"data": ranks}

    def fits(self, load: Workload, compute: Compute, room: int) -> bool:
        return self.memory(load, compute, room).total <= room

    def flops_per_token(self, context: int) -> float:
        """Forward and backward."""
        return 6 * self.active + 6 * self.layers * self.hidden_size * context

    def memory(self, load: Workload, compute: Compute, room: int) -> Memory:
        """At the fuller of two moments: the start of the backward pass, and sampling."""
        weights, ranks = FP32 * self.total, compute.parallel.ranks
        stay = compute.device == "cpu" or load.teachers * weights <= RESIDENT_TEACHERS * room
        others = weights * (load.judges + (load.teachers if stay else min(1, load.teachers)))
        engine = self._engine(load, compute, room)
        if load.trains is None:
            return Memory(weights=weights * load.copies, sampling=engine, runtime=runtime(compute))
        trained = weights * (load.trains == "all")
        gradients = trained // ranks if compute.parallel.zero == 2 else trained
        activations, head = self._activations(load, compute)
        learns = gradients + activations + head > engine
        return Memory(
            weights=weights * (1 + load.qat),
            gradients=gradients * learns,
            optimizer=2 * trained // ranks,
            activations=activations * learns,
            workspace=head * learns,
            sampling=others + engine * (not learns),
            runtime=runtime(compute),
        )

    def least(self, load: Workload, compute: Compute, room: int) -> int:
        """What a device would hold however many there were."""
        return FP32 * self.total * (max(1, load.copies) + load.judges) + runtime(compute)

    def traffic(self, load: Workload, compute: Compute) -> Traffic:
        p = compute.parallel
        if load.trains != "all":
            return Traffic()
        reductions = TokenSplit.of(load, compute).batches if p.zero == 2 else 1
        return Traffic(data=FP32 * self.total * (reductions + 1) * (p.ranks - 1) // p.ranks)

    def seconds(self, load: Workload, compute: Compute, hardware: Hardware, peak: float) -> float:
        p, forward = compute.parallel, self.flops_per_token(load.longest) / 3
        samplers = min(p.ranks if load.trains else 1, max(1, load.sequences))
        sampling = load.sampled * forward / (samplers * peak * hardware.sampling_share)
        if load.trains is None:
            return sampling
        passes = {"all": 3 + p.recompute, "adapters": 2 + p.recompute, "draft": 1}[load.trains]
        flops = (passes + (load.teachers > 0)) * forward * load.tokens / p.ranks
        rate = hardware.network_gb_per_second if p.nodes > 1 else hardware.link_gb_per_second
        sending = self.traffic(load, compute).total / 1e9 / rate
        return sampling + load.steps * (flops / (peak * hardware.training_share) + sending)

    def _engine(self, load: Workload, compute: Compute, room: int) -> int:
        if compute.engine.name == "vllm" and load.sampled:
            return int(compute.engine.vllm.gpu_memory * room)
        sequences = min(load.sequences, compute.max_sequences)
        tokens = min(sequences * load.longest, max(load.longest, compute.engine.cache_tokens))
        held = bf16_copy(self.total, compute) + prefix_cache(load, compute, room)
        return held + FP32 * tokens * self.layers * self.kv_size

    def _activations(self, load: Workload, compute: Compute) -> tuple[int, int]:
        tokens, kind = TokenSplit.of(load, compute).tokens, compute.device.partition(":")[0]
        inner = 2 if compute.precision == "bf16" and kind == "cuda" else FP32
        streams = STREAMS + EXPERT_VECTORS * self.top_k
        layer = inner * (streams * self.hidden_size + MLP_VECTORS * self.mlp_size)
        if load.trains == "draft":
            kept = load.mtp_passes * layer
        elif compute.parallel.recompute:
            kept = layer + self.layers * FP32 * self.hidden_size
        else:
            kept = self.layers * layer
        rows = min(tokens, max(256, HEAD_CHUNK[kind] // self.vocab_size))
        return tokens * kept, FP32 * self.vocab_size * (3 * rows + self.hidden_size)
