"""Standard benchmarks: tasks of `lm-eval`, and environments played on a whole file."""

from k3.eval.benchmarks.suite import benchmark_samples, check_benchmarks

__all__ = ["benchmark_samples", "check_benchmarks"]
