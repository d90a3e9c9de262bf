"""A working folder in which commands run, and what a backend must do to run them."""

import base64
import signal
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol, Self

from k3.errors import InfrastructureError, UserError

# What an isolation tool or a container service must do: run one command on some files.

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


SNAPSHOT_VERSION = 1


class Sandbox:
    """Its whole state is `files`. No process outlives a command, so between two it is paused."""

    def __init__(
        self,
        backend: Backend,
        files: Mapping[str, str | bytes] | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.backend, self.limits = backend, limits or Limits()
        self.files = {path: _bytes(content) for path, content in (files or {}).items()}

    def run(self, argv: Sequence[str], stdin: str | bytes = b"") -> Execution:
        for path in self.files:
            if fault := _fault(path.removesuffix("/"), self.files):
                raise ValueError(f"{path!r} {fault}")
        command = Command(tuple(argv), self.files, _bytes(stdin), self.limits)
        execution = self.backend.execute(command)
        self.files = dict(execution.files)
        return execution

    def python(self, source: str, stdin: str | bytes = b"") -> Execution:
        return self.run(["python", "-c", source], stdin)

    def shell(self, script: str, stdin: str | bytes = b"") -> Execution:
        return self.run(["sh", "-c", script], stdin)

    def write(self, path: str, content: str | bytes) -> None:
        """For a path that a model chose: raises `ValueError` if no file can have it."""
        if fault := _fault(path, self.files):
            raise ValueError(f"{path!r} {fault}")
        if any(other.startswith(f"{path}/") for other in self.files):
            raise ValueError(f"{path!r} is a folder")
        self.files[path] = _bytes(content)

    def fork(self) -> Self:
        """A copy whose commands leave this one as it is."""
        return type(self)(self.backend, self.files, self.limits)

    def snapshot(self) -> dict[str, Any]:
        """As JSON values, for a sandbox on any backend."""
        files = {path: base64.b64encode(data).decode() for path, data in self.files.items()}
        return {"version": SNAPSHOT_VERSION, "files": files, "limits": asdict(self.limits)}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if (version := snapshot.get("version")) != SNAPSHOT_VERSION:
            raise UserError(f"this k3 reads sandboxes of version {SNAPSHOT_VERSION}, not {version}")
        self.files = {path: base64.b64decode(data) for path, data in snapshot["files"].items()}
        self.limits = Limits(**snapshot["limits"])

    def close(self) -> None:
        self.files = {}


def _fault(path: str, files: Mapping[str, bytes]) -> str | None:
    parts = path.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in path:
        return "is not a plain relative path"
    if _bytes(path).decode() != path:
        return "is not valid Unicode"
    if len(_bytes(path)) > 1024 or max(len(_bytes(part)) for part in parts) > 255:
        return "is too long"
    if any("/".join(parts[:end]) in files for end in range(1, len(parts))):
        return "lies inside a file"
    return None


def _bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
