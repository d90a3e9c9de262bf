"""RoPE, which K2 has and K3 has not. Only a baseline uses it."""

import torch
from torch import Tensor


def positions(cu_seqlens: Tensor, first: Tensor | int) -> Tensor:
    """[tokens]: each one's place in its sequence, whose packed part starts at `first`."""
    shifts = (first - cu_seqlens[:-1]).repeat_interleave(cu_seqlens.diff())
    return torch.arange(len(shifts)) + shifts


def turns(places: Tensor, size: int, base: float) -> Tensor:
    """[tokens, size / 2], complex and of length 1."""
    angles = places[:, None] * base ** (-torch.arange(0, size, 2, dtype=torch.float64) / size)
    return torch.complex(angles.cos().float(), angles.sin().float())


def rotate(x: Tensor, by: Tensor) -> Tensor:
    """x: [..., size]. Neighbouring channels pair up, as in DeepSeek-V3."""
    pairs = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    turned = torch.view_as_complex(pairs.unflatten(-1, (-1, 2))) * by.to(x.device)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)
