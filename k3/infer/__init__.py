"""Sampling and scoring."""

from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Completion, Engine, Request, Sampling
from k3.infer.site import open_engine

__all__ = ["BuiltinEngine", "Completion", "Engine", "Request", "Sampling", "open_engine"]
