"""Trades time for a device's memory: recomputing activations, and moving them to the host."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from k3.config.parallel import ParallelConfig
from k3.model import K3
from k3.model.layer import Depth, Layer, Signals


def save_memory(model: K3, config: ParallelConfig) -> None:
    """For the backbone's layers. The MTP layer keeps keys from call to call as a draft."""
    if not config.recompute and not config.offload:
        return
    host = _Host() if config.offload else None
    for layer in model.layers:
        if isinstance(layer, Layer):
            vars(layer)["forward"] = _Frugal(layer, config.recompute, host)


class _Frugal:
    def __init__(self, layer: Layer, recompute: bool, host: "_Host | None") -> None:
        self.layer, self.recompute, self.host = layer, recompute, host

    def __call__(self, depth: Depth, *others: Any) -> tuple[Depth, Signals]:
        def forward(running: Tensor, *blocks: Tensor) -> tuple[Depth, Signals]:
            return Layer.forward(self.layer, Depth(blocks, running), *others)

        inputs = (depth.running, *depth.blocks)
        if not torch.is_grad_enabled():
            return forward(*inputs)
        with self.host.keeping(self.layer) if self.host else nullcontext():
            if not self.recompute:
                return forward(*inputs)
            # Ranks that stopped early, each at its own place, would miss each other's exchanges.
            result: tuple[Depth, Signals] = checkpoint(
                forward, *inputs, use_reentrant=False, preserve_rng_state=False, early_stop=False
            )
            return result


class _Host:
    """Unlike PyTorch's `save_on_cpu`, it copies no weight, and a block once for all its readers."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()

    def keeping(self, layer: Layer) -> AbstractContextManager[None]:
        weights = {p.untyped_storage().data_ptr() for p in layer.parameters()}

        def pack(x: Tensor) -> tuple[Tensor, torch.device]:
            if not x.is_floating_point() or x.untyped_storage().data_ptr() in weights:
                return x.detach(), x.device
            version, kept = self.copies.get(x, (None, None))
            if version != x._version:
                kept = torch.empty_like(x, device="cpu", pin_memory=x.is_cuda)
                self.copies[x] = x._version, kept.copy_(x.detach(), non_blocking=True)
            return kept, x.device

        def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
            return packed[0].to(packed[1], non_blocking=True)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
