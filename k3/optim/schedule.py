"""A linear warm-up, then a cosine."""

import math

from k3.config.optimizer import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 0."""
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.lr * (config.final_lr + (1 - config.final_lr) * cosine)
