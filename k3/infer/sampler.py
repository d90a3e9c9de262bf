"""From logits to tokens."""

import torch
from torch import Tensor

from k3.kernels.head import log_probs


class Sampler:
    def __init__(self, temperature: float, seed: int, device: torch.device) -> None:
        self.temperature = temperature
        self.generator = torch.Generator(device).manual_seed(seed)

    def distribution(self, logits: Tensor) -> Tensor:
        """[..., vocabulary]; one-hot when greedy, so that speculation needs no second rule."""
        if self.temperature == 0:
            return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        return (logits / self.temperature).softmax(-1)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device)

    def draw(self, weights: Tensor) -> Tensor:
        """[rows, vocabulary] -> [rows]. Inverting the CDF takes one random number for a row."""
        cdf = weights.cumsum(-1)
        return torch.searchsorted(cdf, (1 - self.uniform(len(cdf), 1)) * cdf[:, -1:])[:, 0]

    def log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        flat = log_probs(logits.flatten(0, -2), tokens.flatten(), self.temperature or 1.0)
        return flat.view(tokens.shape)
