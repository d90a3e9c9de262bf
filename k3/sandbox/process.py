"""Starts the guest, hands it a command and reads its answer."""

import functools
import marshal
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from types import CodeType
from typing import cast

from k3.sandbox.backend import Command, Execution, Limit, SandboxError

PYTHON = Path(sys.executable).resolve()
PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
VENV = f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n".encode()
"""A program's `python` is a virtual environment, so that it runs none of the host's .pth files."""
# The guest arrives compiled, which saves a tenth of a short command's time.
GUEST = (str(PYTHON), "-S", "-c", "import marshal,sys;exec(marshal.load(sys.stdin.buffer))")
GRACE_SECONDS = 30
"""How long the guest may be silent after the command's own time is up."""


class Unisolated:
    """A temporary folder and limits on each process. It stops a runaway, and hides nothing."""

    def execute(self, command: Command) -> Execution:
        with tempfile.TemporaryDirectory(prefix="k3-", ignore_cleanup_errors=True) as folder:
            root = Path(folder)
            for name in ("bin", "tmp", "work"):
                (root / name).mkdir()
            (root / "pyvenv.cfg").write_bytes(VENV)
            for name in ("python", "python3"):
                (root / "bin" / name).symlink_to(PYTHON)
            path = f"{root / 'bin'}:{os.environ.get('PATH', os.defpath)}"
            variables = environment(path, str(root / "tmp"))
            return converse(GUEST, command, variables, cwd=root / "work")


def environment(path: str, scratch: str) -> dict[str, str]:
    """All that a program is told; none of the trainer's variables."""
    return {
        "PATH": path,
        "HOME": scratch,
        "TMPDIR": scratch,
        "LANG": "C.UTF-8",
        "PYTHONPATH": os.pathsep.join(PACKAGES),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",
        "MPLBACKEND": "agg",
    }


def converse(
    argv: Sequence[str],
    command: Command,
    variables: dict[str, str],
    *,
    cwd: Path | None = None,
    isolated: bool = False,
    descriptors: Sequence[int] = (),
    started: Callable[[], None] = lambda: None,
) -> Execution:
    request = (command.argv, dict(command.files), command.stdin, asdict(command.limits), isolated)
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(
            argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=variables,
            cwd=cwd,
            pass_fds=descriptors,
            start_new_session=True,
        ) as process:
            try:
                started()
                answer, complaint = process.communicate(
                    _guest() + marshal.dumps(request), command.limits.wall_seconds + GRACE_SECONDS
                )
            finally:
                process.kill()
    except subprocess.TimeoutExpired as error:
        raise SandboxError(f"no answer in {error.timeout:.0f} seconds") from error
    if process.returncode:
        reason = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise SandboxError(reason or f"it ended with status {process.returncode}")
    return _read(answer, command)


@functools.cache
def _guest() -> bytes:
    code: CodeType = compile(Path(__file__).with_name("guest.py").read_bytes(), "guest", "exec")
    return marshal.dumps(code)


def _read(answer: bytes, command: Command) -> Execution:
    """Plain strings behind their lengths: `marshal` is not safe on what comes out of a sandbox."""
    fields, at = [], 0
    while at < len(answer):
        end = at + 8 + int.from_bytes(answer[at : at + 8])
        fields.append(answer[at + 8 : end])
        at = end
    if at != len(answer) or len(fields) < 4 or len(fields) % 2:
        raise SandboxError("its answer was cut short")
    status, limit, stdout, stderr, *rest = fields
    exceeded = cast(Limit, limit.decode()) or None
    files = dict(zip(map(bytes.decode, rest[::2]), rest[1::2], strict=True))
    kept = command.files if exceeded == "disk" else files
    return Execution(int(status), stdout, stderr, exceeded, kept)
