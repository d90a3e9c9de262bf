"""Runs a model's programs apart from the trainer, its files and its network."""

from k3.sandbox.choice import open_sandbox, require_isolation
from k3.sandbox.sandbox import Backend, Command, Execution, Limits, Sandbox, SandboxError

__all__ = [
    "Backend",
    "Command",
    "Execution",
    "Limits",
    "Sandbox",
    "SandboxError",
    "open_sandbox",
    "require_isolation",
]
