"""A model's parameters and FLOPs, and the MFU of a training step."""

import functools
import time
from collections.abc import Sequence

import torch

from k3.config.compute import Compute, Precision
from k3.kernels.matmul import linear
from k3.model.causal import CausalLM
from k3.model.k3 import Size, measure

__all__ = ["Meter", "Size", "measure", "peak_flops", "product_rate"]

PEAK_BF16 = {
    "GB200": 2500e12,
    "B200": 2250e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}
"""NVIDIA's figures for dense products, in FLOP/s. The first name that fits a device counts."""


def peak_flops(device: torch.device, precision: Precision) -> float:
    """The maker's figure where there is one, and else the measured rate of large products."""
    if device.type == "cuda" and precision == "bf16":
        name = torch.cuda.get_device_name(device)
        if known := next((rate for part, rate in PEAK_BF16.items() if part in name), None):
            return known
    return _measured_once(device, precision, torch.get_num_threads())


@functools.cache
def _measured_once(device: torch.device, precision: Precision, threads: int) -> float:
    return product_rate(device, precision)


@torch.no_grad()
def product_rate(device: torch.device, precision: Precision, rounds: int = 2) -> float:
    """The best FLOP/s that PyTorch's product or k3's own reaches on square matrices."""
    size = 768 if device.type == "cpu" else 8192
    a, best = torch.full((size, size), 0.5, device=device), 0.0
    if device.type != "cpu" and precision == "bf16":
        a = a.bfloat16()
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
        for product in (linear, torch.mm) * (rounds + 1):
            started = time.perf_counter()
            product(a, a)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


class Meter:
    """Model FLOPs: the text model's products, for every sequence in full.

    A prompt that a group shares is computed once and counted each time, so RL's MFU can pass 1.
    """

    def __init__(self, model: CausalLM, compute: Compute, devices: int = 1) -> None:
        self.flops_per_token = model.flops_per_token
        self.peak = devices * peak_flops(torch.device(compute.device), compute.precision)
        trains = [p.requires_grad for p in model.layers.parameters()]
        # A frozen weight needs no gradient, and a frozen model no backward pass.
        self.passes = 3 if all(trains) else 2 if any(trains) else 1
        self.flops = 0.0
        """Of all that was counted so far."""

    def count(self, lengths: Sequence[int], passes: int = 1) -> float:
        """The FLOPs of these sequences; a forward pass is one of training's three passes."""
        tokens = sum(lengths)
        context = sum(length**2 for length in lengths) // max(1, tokens)
        flops = tokens * self.flops_per_token(context) * passes / 3
        self.flops += flops
        return flops

    def read(self, lengths: Sequence[int], seconds: float) -> dict[str, float]:
        """`lengths` are those of the whole step's sequences, on all devices."""
        tokens, flops = sum(lengths), self.count(lengths, self.passes)
        mfu = flops / seconds / self.peak
        return {"tokens_per_second": tokens / seconds, "mfu": mfu, "peak_share": mfu}
