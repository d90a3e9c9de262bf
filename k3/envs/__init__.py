"""Environments: seeded problems, with a verifier and correct demonstrations."""

from k3.envs.checking import check
from k3.envs.env import Content, Env, Step, Style
from k3.envs.task import Problem, Task

__all__ = ["Content", "Env", "Problem", "Step", "Style", "Task", "check"]
