"""Environments: seeded problems, with a verifier and correct demonstrations."""

from k3.envs.checking import check
from k3.envs.env import Content, Env, Step, Style, Work
from k3.envs.task import Problem, Task
from k3.envs.toolbox import ToolEnv, ToolError, tool
from k3.envs.turns import call, say
from k3.records.failure import InfrastructureError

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
    "call",
    "check",
    "say",
    "tool",
]
