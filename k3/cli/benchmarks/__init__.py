"""Benchmarks. Each module in `NAMES` has `measure(compute)`, which yields its ratios."""

NAMES = ("kernels", "data", "sandbox", "rollouts", "serve", "plan")
