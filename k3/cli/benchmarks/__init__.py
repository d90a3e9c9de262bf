"""Benchmarks. Each module in `NAMES` has `measure(compute)`, which yields its ratios."""

NAMES = (
    "kernels",
    "data",
    "sandbox",
    "rollouts",
    "serve",
    "plan",
    "sharding",
    "overlap",
    "sampling",
    "grpo",
)
PUBLISHED = ("sampling", "grpo")
"""Their `measure` also takes a published `model`, and `steps`."""
