"""Copies between the host and a GPU that make the host wait as little as it can.

`Tensor.to` waits for all queued kernels, in either direction. Meanwhile the GPU gets no more.
"""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Does not wait. `x` may be changed at once, since the GPU reads a pinned copy."""
    if x.device == device:
        return x
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def download(*tensors: Tensor) -> list[NDArray[Any]]:
    """Waits once for all of them, which are on one device."""
    if tensors[0].is_cuda:
        stream = torch.cuda.current_stream(tensors[0].device)
        tensors = tuple(x.to("cpu", non_blocking=True) for x in tensors)
        stream.synchronize()
    return [x.numpy(force=True) for x in tensors]
