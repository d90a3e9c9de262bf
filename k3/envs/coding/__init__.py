"""Coding environments. No verdict is reached in a process that runs the model's code."""

from k3.envs.coding.calls import results
from k3.envs.coding.linear import LinearFunction

__all__ = ["LinearFunction", "results"]
