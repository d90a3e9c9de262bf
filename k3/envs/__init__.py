"""Environments: seeded problems, with a verifier and correct demonstrations."""

from k3.envs.env import Content, Env, Step, Style, ToolEnv, ToolError, Work, call, say, tool
from k3.envs.task import Problem, Task, benchmark_env
from k3.envs.trial import check
from k3.errors import InfrastructureError

__all__ = [
    "Content",
    "Env",
    "InfrastructureError",
    "Problem",
    "Step",
    "Style",
    "Task",
    "ToolEnv",
    "ToolError",
    "Work",
    "benchmark_env",
    "call",
    "check",
    "say",
    "tool",
]
