"""Projections, norms, RoPE and the gated MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from k3.kernels.matmul import linear, linears
from k3.kernels.rms_norm import rms_norm
from k3.kernels.situ_glu import situ_glu
from k3.model.parallel.fsdp import local, own_part

Caps = tuple[float, float] | None


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)

    def matrix(self) -> Tensor:
        """What `forward` multiplies by, an adapter included."""
        return self.weight

    def scale_rows(self, factors: Tensor) -> None:
        """Scales `matrix()` in place by factors: [outputs]."""
        local(self.weight).mul_(own_part(self.weight, factors)[:, None])


def project(x: Tensor, *projections: nn.Module) -> Sequence[Tensor]:
    """Each projection of x. Plain ones share a call, and add up x's gradient in place."""
    weights = [p.weight for p in projections if type(p) is Linear]
    return linears(x, weights) if len(weights) == len(projections) else [p(x) for p in projections]


def take_parts(new: nn.Module, old: nn.Module) -> None:
    """Gives a module that replaces another that one's parts, with any adapters and packing."""
    for name, part in (*old.named_children(), *old.named_parameters(recurse=False)):
        setattr(new, name, part)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return rms_norm(x, self.weight, self.eps, gate)


def glu(gate: Tensor, up: Tensor, caps: Caps) -> Tensor:
    """SiTU-GLU, or SwiGLU without caps."""
    return F.silu(gate) * up if caps is None else situ_glu(gate, up, *caps)


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, caps: Caps) -> None:
        super().__init__()
        self.gate_proj = Linear(width, hidden)
        self.up_proj = Linear(width, hidden)
        self.down_proj = Linear(hidden, width)
        self.caps = caps

    def forward(self, x: Tensor) -> Tensor:
        gate, up = project(x, self.gate_proj, self.up_proj)
        y: Tensor = self.down_proj(glu(gate, up, self.caps))
        return y


# RoPE, which K2 has and K3 has not. Only a baseline uses it.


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
