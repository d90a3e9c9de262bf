"""One layer, as a map from `Depth` to `Depth`."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from k3.config.model import ModelConfig
from k3.config.plug_ins import resolve
from k3.kernels.attn_res import attn_res
from k3.model.basic import MLP, Linear, RMSNorm
from k3.model.cache import Window
from k3.model.kda import KDA
from k3.model.mla import MLA, Unrolled
from k3.model.moe import LatentMoE
from k3.model.router import Router, Routing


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
        past: Window | Unrolled | None = None,
        replay: Tensor | None = None,
    ) -> tuple[Depth, Signals]:
        signals = Signals()
        x = depth.mix(self.self_attention_res_norm, self.self_attention_res_proj)
        y = self.self_attn(self.input_layernorm(x), cu_seqlens, past)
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
