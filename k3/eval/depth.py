"""What each sublayer reads through AttnRes: softmax over sources of w · RMSNorm(source)."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from k3.model import K3
from k3.model.basic import Linear, RMSNorm
from k3.model.layer import Depth, Layer
from k3.records.batch import Example, micro_batches
from k3.records.results import Mix

BATCH_TOKENS = 2048


def depth_weights(model: K3, examples: Sequence[Example]) -> tuple[Mix, ...]:
    """The means over the examples' tokens; nothing for a model without AttnRes."""
    if model.config.block_size is None:
        return ()
    weights: dict[str, list[Tensor]] = defaultdict(list)
    attended: list[Tensor] = []

    def keep(_: object, __: object, output: Tensor | tuple[Tensor, ...]) -> None:
        attended.append(output if isinstance(output, Tensor) else output[0])

    layers = [layer for layer in model.layers if isinstance(layer, Layer)]
    with model.frozen(), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.self_attn.register_forward_hook(keep))
        for batch in (batch.to(model.device) for batch in micro_batches(examples, BATCH_TOKENS)):
            passage = model.start(batch)
            for index, layer in enumerate(layers):
                before = passage.depth
                passage = model.advance(passage, range(index, index + 1), batch)
                running = attended.pop() + (0 if layer.starts_block else before.running)
                between = Depth(passage.depth.blocks, running)
                weights[f"{index + 1} attention"].append(
                    _weights(before, layer.self_attention_res_norm, layer.self_attention_res_proj)
                )
                weights[f"{index + 1} MLP"].append(
                    _weights(between, layer.mlp_res_norm, layer.mlp_res_proj)
                )
            weights["head"].append(
                _weights(passage.depth, model.output_attn_res_norm, model.output_attn_res_proj)
            )
    return tuple(Mix(name, tuple(torch.cat(w).mean(0).tolist())) for name, w in weights.items())


def _weights(depth: Depth, norm: RMSNorm | None, proj: Linear | None) -> Tensor:
    """[tokens, sources]. The fused kernel never holds them."""
    assert norm is not None and proj is not None
    sources = torch.stack([source.float() for source in (*depth.blocks, depth.running)], 1)
    scale = torch.rsqrt(sources.square().mean(-1) + norm.eps)
    return ((sources * (norm.weight * proj.weight[0])).sum(-1) * scale).softmax(-1)
