"""What an isolation tool or a container service must do: run one command on some files."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from k3.records.failure import InfrastructureError

Limit = Literal["time", "memory", "output", "disk"]


class SandboxError(InfrastructureError):
    """The sandbox failed, not the program in it. It says nothing of the model, so is no reward."""


@dataclass(frozen=True)
class Limits:
    """For one command, with all the processes that it starts."""

    cpu_seconds: float = 10
    wall_seconds: float = 60
    """Far above `cpu_seconds`, so that a busy machine does not fail a right program."""
    memory_bytes: int = 2**30
    processes: int = 32
    """Threads count too."""
    output_bytes: int = 2**20
    disk_bytes: int = 2**26


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    files: Mapping[str, bytes]
    """The working folder, by relative path. A path that ends in `/` is an empty folder."""
    stdin: bytes = b""
    limits: Limits = Limits()


@dataclass(frozen=True)
class Execution:
    status: int
    """Negative if a signal ended the command."""
    stdout: bytes = b""
    stderr: bytes = b""
    exceeded: Limit | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The working folder afterwards."""

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and self.exceeded is None

    def report(self, characters: int = 4000) -> str:
        """For a model to read: both ends of the output, and what went wrong."""
        text = (self.stdout + self.stderr).decode(errors="replace").rstrip()
        if len(text) > characters:
            half = characters // 2
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[-half:]}"
        if self.exceeded:
            text += f"\n[stopped at the limit on {self.exceeded}]"
        elif self.status < 0:
            text += f"\n[ended by a signal: {signal.strsignal(-self.status)}]"
        elif self.status:
            text += f"\n[exit status {self.status}]"
        return text.lstrip("\n")


class Backend(Protocol):
    def execute(self, command: Command) -> Execution:
        """Runs it in a fresh container with `python` and `sh` on the path, and leaves no process.

        Whatever the program does is an `Execution`; only the backend's own failure raises
        `SandboxError` or `OSError`. Several threads may call at once.
        """
