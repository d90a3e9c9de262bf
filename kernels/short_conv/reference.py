import torch
from torch import Tensor
from torch.nn import functional as F

from k3.kernels.carry import Carry


def short_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor, carry: Carry | None = None) -> Tensor:
    """Lays each sequence out after its own window, and convolves them all as one."""
    x, taps, lengths = x.float(), weight.shape[1], cu_seqlens.diff()
    gaps = torch.arange(len(lengths)) * (taps - 1)
    windows = (cu_seqlens[:-1] + gaps)[:, None] + torch.arange(taps - 1)
    firsts = (torch.arange(len(x)) + gaps.repeat_interleave(lengths)).to(x.device)
    line = x.new_zeros(len(x) + windows.numel(), x.shape[1]).index_copy(0, firsts + taps - 1, x)
    if carry:
        line[windows] = carry.buffer[carry.rows]
        if carry.update:
            carry.buffer[carry.rows] = line[windows + lengths[:, None]]
    span = len(line) - taps + 1
    y = line[:span] * weight[:, 0]
    for tap in range(1, taps):
        y = y + line[tap : tap + span] * weight[:, tap]
    return F.silu(y[firsts])
