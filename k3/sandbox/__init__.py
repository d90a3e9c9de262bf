"""Runs a model's programs apart from the trainer."""

from k3.sandbox.process import Execution, Limits, run_python

__all__ = ["Execution", "Limits", "run_python"]
