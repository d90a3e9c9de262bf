import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser; mirrors cpu.cpp."""
    x = x & _LOW
    x = (x ^ x >> 16) * 0x85EBCA6B & _LOW
    x = (x ^ x >> 13) * 0xC2B2AE35 & _LOW
    return x ^ x >> 16


def sample(
    logits: Tensor, temperatures: Tensor, floors: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    first = _mix(seeds ^ _mix(positions))
    columns = (temperatures, floors, first, _mix((seeds >> 32) + first))
    temperatures, floors, first, second = (x.to(logits.device)[:, None] for x in columns)
    bits = _mix(_mix(torch.arange(logits.shape[1], device=logits.device) + first) ^ second)
    noise = -torch.log1p(-((bits + 0.5) / 2**32).clamp(max=1 - 2**-24))
    greedy = temperatures == 0
    log_probs = (logits.float() / temperatures.masked_fill(greedy, 1)).log_softmax(1)
    scores = torch.where(greedy, logits, log_probs - noise.log())
    tokens = scores.masked_fill(logits < floors, -torch.inf).argmax(1)
    entropies = torch.special.entr(log_probs.exp()).sum(1)
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0], entropies
