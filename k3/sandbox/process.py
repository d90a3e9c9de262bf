"""The host's end of a guest, and the backends that run commands through guests."""

import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

from k3.sandbox.sandbox import Command, Execution, Limit, Limits, SandboxError

PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
VENV = f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n".encode()
"""A program's `python` is a virtual environment, so that it runs none of the host's .pth files."""
# The guest's code arrives compiled, ahead of the first command.
GUEST = (str(PYTHON), "-S", "-c", "import marshal,sys;exec(marshal.load(sys.stdin.buffer))")
GRACE_SECONDS = 30.0
"""How long a guest may be silent after its command's own time is up."""


class Guest:
    """A running guest.py. `argv` starts it, and `scratch` is its folder for temporary files."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        isolated: bool,
        path: str,
        scratch: str,
        cwd: Path | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self.isolated, self.untouched, self._unsent = isolated, True, _code()
        self.held = contextlib.ExitStack()
        self.close = weakref.finalize(self, self.held.close)
        self._socket, theirs = socket.socketpair()
        self.held.enter_context(self._socket)
        self._answers = self.held.enter_context(self._socket.makefile("rb"))
        with theirs:
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=_environment(path, scratch),
                cwd=cwd,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.held.enter_context(self._process)
        self.held.callback(_kill, self._process)

    def execute(self, command: Command) -> Execution:
        limits = command.limits
        request = marshal.dumps(
            (command.argv, dict(command.files), command.stdin, asdict(limits), self.isolated)
        )
        self._socket.settimeout(limits.wall_seconds + GRACE_SECONDS)
        try:
            self._socket.sendall(self._unsent + len(request).to_bytes(8) + request)
            self._unsent = b""
            # Strings behind their lengths: `marshal` is not safe on what comes out of a sandbox.
            fields = [self._read(self._number()) for _ in range(self._number())]
        except TimeoutError as error:
            raise SandboxError(f"no answer in {self._socket.gettimeout():.0f} s") from error
        except (EOFError, ConnectionError) as error:
            _kill(self._process)
            complaint = self._process.communicate()[1].decode(errors="replace").strip()
            raise SandboxError(complaint.rpartition("\n")[2] or "it was killed") from error
        status, limit, untouched, stdout, stderr, *folder = fields
        self.untouched, exceeded = bool(untouched), cast(Limit, limit.decode()) or None
        files = dict(zip(map(bytes.decode, folder[::2]), folder[1::2], strict=True))
        kept = command.files if exceeded == "disk" else files
        return Execution(int(status), stdout, stderr, exceeded, kept)

    def _number(self) -> int:
        return int.from_bytes(self._read(8))

    def _read(self, size: int) -> bytes:
        if len(data := self._answers.read(size)) < size:
            raise EOFError
        return data


Start = Callable[[Limits], Guest]


@dataclass(frozen=True)
class Fresh:
    """A new guest for every command."""

    start: Start

    def execute(self, command: Command) -> Execution:
        with contextlib.closing(self.start(command.limits)) as guest:
            return guest.execute(command)


class Kept:
    """Uses a guest again if its command left no file, and so saves nearly all of a short run.

    Every command still gets new processes, but they could read earlier commands in the memory
    that they inherit. So this is for `nano`'s tasks alone.
    """

    def __init__(self, start: Start) -> None:
        self.start = start
        self._idle: defaultdict[tuple[int, Limits], list[Guest]] = defaultdict(list)

    def execute(self, command: Command) -> Execution:
        idle = self._idle[os.getpid(), command.limits]
        try:
            guest = idle.pop()
        except IndexError:
            guest = self.start(command.limits)
        with contextlib.ExitStack() as stack:
            stack.callback(guest.close)
            execution = guest.execute(command)
            if guest.untouched:
                stack.pop_all()
                idle.append(guest)
        return execution


def unisolated(limits: Limits) -> Guest:
    """A temporary folder, and limits on each process. It stops a runaway, and hides nothing."""
    folder = tempfile.TemporaryDirectory(prefix="k3-", ignore_cleanup_errors=True)
    root = Path(folder.name)
    for name in ("bin", "tmp"):
        (root / name).mkdir()
    (root / "pyvenv.cfg").write_bytes(VENV)
    for name in ("python", "python3"):
        (root / "bin" / name).symlink_to(PYTHON)
    path = f"{root / 'bin'}:{os.environ.get('PATH', os.defpath)}"
    guest = Guest(GUEST, isolated=False, path=path, scratch=str(root / "tmp"), cwd=root)
    guest.held.enter_context(folder)
    return guest


def _environment(path: str, scratch: str) -> dict[str, str]:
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


@functools.cache
def _code() -> bytes:
    source = Path(__file__).with_name("guest.py").read_bytes()
    return marshal.dumps(compile(source, "guest", "exec"))


def _kill(process: "subprocess.Popen[bytes]") -> None:
    # Until the process is reaped, its number cannot be another's.
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
