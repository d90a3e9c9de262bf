"""One layer, as a map from `Depth` to `Depth`, and the MTP layer."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from k3.config.inputs import resolve
from k3.config.model import ModelConfig
from k3.kernels.attn_res import attn_res
from k3.model.attention import KDA, MLA, Unrolled
from k3.model.basic import MLP, Linear, RMSNorm
from k3.model.cache import Window
from k3.model.moe import LatentMoE, Router, Routing
from k3.model.prefixes import SharedPrefixes


@dataclass(frozen=True)
class Depth:
    """The finished AttnRes blocks, and the running sum of the open one; each [tokens, width].

    The embedding starts as the running sum. Without AttnRes that sum is the residual stream.
    """

    blocks: tuple[Tensor, ...]
    running: Tensor

    def mix(self, norm: RMSNorm | None, proj: Linear | None) -> Tensor:
        if norm is None or proj is None or not self.blocks:
            return self.running
        return attn_res([*self.blocks, self.running], norm.weight * proj.weight[0], norm.eps)


@dataclass(frozen=True)
class Signals:
    """What the optimiser needs from a forward pass, by the module that it concerns."""

    routings: dict[Router, Routing] = field(default_factory=dict)
    largest_logits: dict[MLA, Tensor] = field(default_factory=dict)

    def __or__(self, other: "Signals") -> "Signals":
        return Signals(self.routings | other.routings, self.largest_logits | other.largest_logits)

    def expand(self, shared: SharedPrefixes) -> "Signals":
        """With a shared token in the loads of every sequence, so that no batching changes them."""
        routings = {}
        for router, routing in self.routings.items():
            loads = shared.expand(routing.experts).flatten().bincount(minlength=len(routing.loads))
            routings[router] = replace(routing, loads=loads.to(routing.loads.dtype))
        return Signals(routings, self.largest_logits)


def mix_parameters(config: ModelConfig, used: bool) -> tuple[RMSNorm | None, Linear | None]:
    if not used:
        return None, None
    return RMSNorm(config.width, config.norm_eps), Linear(config.width, 1)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        """The index after the last is the MTP layer: MLA and experts on a plain residual stream."""
        super().__init__()
        width, eps, is_mtp = config.width, config.norm_eps, index == config.layers
        block_size = None if is_mtp else config.block_size
        self.starts_block = block_size is not None and index % block_size == 0

        mixes = block_size is not None
        self.self_attention_res_norm, self.self_attention_res_proj = mix_parameters(config, mixes)
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn: MLA | KDA
        if is_mtp or config.uses_mla(index):
            self.self_attn = MLA(width, config.mla)
        elif config.attention:
            self.self_attn = resolve(config.attention, "model.attention", nn.Module)(config)
        else:
            self.self_attn = KDA(width, config.kda, eps)
        self.has_plug_in = type(self.self_attn) not in (KDA, MLA)
        self.mlp_res_norm, self.mlp_res_proj = mix_parameters(config, mixes)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.sparse = index >= config.dense_layers
        if self.sparse:
            self.block_sparse_moe = LatentMoE(width, config.moe, config.situ, eps)
        elif config.mlp:
            self.mlp: nn.Module = resolve(config.mlp, "model.mlp", nn.Module)(config)
        else:
            self.mlp = MLP(width, config.dense_hidden, config.situ)

    def forward(
        self,
        depth: Depth,
        cu_seqlens: Tensor,
        past: Window | Unrolled | SharedPrefixes | None = None,
        replay: Tensor | None = None,
    ) -> tuple[Depth, Signals]:
        signals = Signals()
        x = depth.mix(self.self_attention_res_norm, self.self_attention_res_proj)
        x = self.input_layernorm(x)
        if isinstance(past, SharedPrefixes) and self.has_plug_in:
            y = past.keep(self.self_attn(past.expand(x), past.cu_seqlens, None))
        else:
            y = self.self_attn(x, cu_seqlens, past)
        if isinstance(self.self_attn, MLA):
            y, largest = y
            if largest is not None:
                signals.largest_logits[self.self_attn] = largest
        if self.starts_block:
            depth = Depth((*depth.blocks, depth.running), y.float())
        else:
            depth = Depth(depth.blocks, depth.running + y)

        x = self.post_attention_layernorm(depth.mix(self.mlp_res_norm, self.mlp_res_proj))
        if self.sparse:
            y, signals.routings[self.block_sparse_moe.gate] = self.block_sparse_moe(x, replay)
        else:
            y = self.mlp(x)
        return Depth(depth.blocks, depth.running + y), signals


# The multi-token prediction layer, which becomes the EAGLE-3 draft.

Taps = tuple[Tensor, Tensor, Tensor]
"""A low, a middle and the final feature of the target; each [tokens, width]."""


class MTP(Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.layers)
        width, eps = config.width, config.norm_eps
        self.enorm, self.hnorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.eh_proj = Linear(2 * width, width)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(width, eps)})
        self.fuse: Linear | None = None

    def add_fusion(self) -> None:
        """Starts as [0 0 I], so that the draft starts as the pretrained layer."""
        identity = torch.eye(len(self.hnorm.weight), device=self.hnorm.weight.device)
        self.fuse = Linear(3 * len(identity), len(identity))
        self.fuse.weight = nn.Parameter(nn.functional.pad(identity, (2 * len(identity), 0)))

    def features(self, taps: Taps) -> Tensor:
        return taps[-1] if self.fuse is None else self.fuse(torch.cat(taps, -1)).float()

    def predict(
        self,
        features: Tensor,
        embeddings: Tensor,
        cu_seqlens: Tensor,
        past: Window | Unrolled | None = None,
    ) -> tuple[Tensor, Tensor, Signals]:
        """From position t's features and token t + 1's embedding, a guess at token t + 2.

        Returns the head's input, and the features with which to take a further step.
        """
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(features)], -1))
        depth, signals = self(Depth((), x.float()), cu_seqlens, past)
        return self.shared_head["norm"](depth.running), depth.running, signals
