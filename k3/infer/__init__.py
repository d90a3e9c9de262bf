"""Sampling and scoring."""

from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Completion, Engine, Request, Sampling

__all__ = ["BuiltinEngine", "Completion", "Engine", "Request", "Sampling"]
