"""A subprocess with limits on time, memory and output.

It contains a runaway program. It does not hide the host's files or network from a hostile one.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

# The child sets its own limits: `preexec_fn` is not safe beside threads. macOS refuses a limit on
# the address space.
_START = """
import resource, sys
seconds, memory, output = map(int, sys.argv[1:])
limits = {"CPU": seconds, "FSIZE": output, "CORE": 0, "NPROC": 0}
if sys.platform != "darwin":
    limits["AS"] = memory
for name, value in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (value, value))
exec(compile(open("main.py", "rb").read(), "main.py", "exec"), {"__name__": "__main__"})
"""


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int = 2
    wall_seconds: float = 10.0
    """Far above `cpu_seconds`, so that a busy machine does not fail a right program."""
    memory_bytes: int = 256 * 2**20
    output_bytes: int = 2**20


@dataclass(frozen=True)
class Execution:
    output: str
    succeeded: bool
    """It exited with status 0, within its limits."""


def run_python(source: str, limits: Limits | None = None) -> Execution:
    """Runs in an empty folder, with no environment and only the standard library."""
    limits = limits or Limits()
    numbers = (math.ceil(limits.cpu_seconds), limits.memory_bytes, limits.output_bytes)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        (Path(folder) / "main.py").write_text(source, "utf-8", "replace")
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, *map(str, numbers)],
            cwd=folder,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limits.wall_seconds)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        succeeded = process.wait() == 0
        output.seek(0)
        return Execution(output.read(limits.output_bytes).decode("utf-8", "replace"), succeeded)
