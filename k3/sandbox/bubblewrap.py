"""Isolation by bubblewrap: new namespaces for every command, on a disk that exists in memory."""

import json
import os
import platform
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from k3.errors import UserError
from k3.sandbox import seccomp
from k3.sandbox.backend import Command, Limits, SandboxError
from k3.sandbox.process import GUEST, PACKAGES, PYTHON, VENV, Fresh, Guest

NOBODY = 65534
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
SETTINGS = ("/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts", "/etc/chromium.d")
"""What the system's programs need of /etc to find their own parts."""
HOME = "/sandbox"
PATH = "/opt/k3/bin:/usr/local/bin:/usr/bin:/bin"
TRIAL = Command(("python", "-S", "-c", "import os; os.fork()"), {})


class Bubblewrap:
    def __init__(self, show: Sequence[str] = (), hide: Sequence[str] = ()) -> None:
        for key, paths, test in (("show", show, Path.exists), ("hide", hide, Path.is_dir)):
            for path in paths:
                if not test(Path(path)):
                    kind = "file or folder" if key == "show" else "folder"
                    raise UserError(f"compute.sandbox.{key}: there is no {kind} {path}")
        self.program = shutil.which("bwrap")
        self.filter = seccomp.program(platform.machine())
        self.view = list(_view(show, hide))

    def obstacle(self) -> str | None:
        """Why it cannot isolate a program here, if so."""
        if sys.platform != "linux" or not self.filter:
            return "bubblewrap needs Linux on x86-64 or 64-bit Arm"
        if not self.program:
            return "bwrap is not installed"
        try:
            trial = Fresh(self.start).execute(TRIAL)
        except (SandboxError, OSError) as error:
            return str(error)
        return None if trial.succeeded else f"a trial failed: {trial.report(200)}"

    def start(self, limits: Limits) -> Guest:
        assert self.program and self.filter
        argv = [self.program, "--unshare-all", "--unshare-user", "--hostname", "sandbox"]
        argv += ["--as-pid-1", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
        for folder in (HOME, "/tmp", "/dev/shm"):
            argv += ["--perms", "1777", "--size", str(limits.disk_bytes), "--tmpfs", folder]
        with ExitStack() as stack:
            theirs = rules, venv = [_holding(self.filter, stack), _holding(VENV, stack)]
            argv += [*self.view, "--file", str(venv.fileno()), "/opt/k3/pyvenv.cfg"]
            argv += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME]
            argv += ["--seccomp", str(rules.fileno())]
            if root := os.getuid() == 0:
                (info, info_end), (gate, _) = _pipe(stack), _pipe(stack)
                argv += ["--info-fd", str(info_end.fileno())]
                argv += ["--userns-block-fd", str(gate.fileno())]
                argv += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
                theirs += [info_end, gate]
            descriptors = [end.fileno() for end in theirs]
            guest = Guest(
                [*argv, *GUEST], isolated=True, path=PATH, scratch="/tmp", descriptors=descriptors
            )
            if root:
                # Bubblewrap waits at the gate until the stack closes it.
                info_end.close()
                _admit_nobody(info.readall())
        return guest


def _pipe(stack: ExitStack) -> tuple[FileIO, FileIO]:
    reader, writer = os.pipe()
    return stack.enter_context(FileIO(reader)), stack.enter_context(FileIO(writer, "w"))


def _holding(data: bytes, stack: ExitStack) -> FileIO:
    reader, writer = _pipe(stack)
    with writer:
        writer.write(data)
    return reader


def _admit_nobody(info: bytes) -> None:
    """Root's namespace gets a second user, for the guest to become. Bubblewrap maps only one."""
    if info:  # Otherwise bubblewrap has failed, and will say why.
        process = Path("/proc", str(json.loads(info)["child-pid"]))
        for name in ("uid_map", "gid_map"):
            (process / name).write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")


def _view(show: Sequence[str], hide: Sequence[str]) -> Iterator[str]:
    """Read-only: the system's programs, Python and its packages. Never k3, which knows answers."""
    prefix = Path(sys.base_prefix).resolve()
    python: list[str | Path] = [prefix / "lib", prefix / "lib64", PYTHON, *PACKAGES]
    wanted: list[str | Path] = [*SYSTEM, *SETTINGS, *python, *show]
    shown: list[Path] = []
    mounts: dict[Path, Path] = {}
    for path in map(Path, wanted):
        if not path.exists() or any(map(path.is_relative_to, shown)):
            continue
        shown.append(path)
        if str(path) in SYSTEM and path.is_symlink():
            yield from ("--symlink", str(path.readlink()), str(path))
        else:
            mounts[path] = path.resolve()
            # Left to bubblewrap, the folders above a mount would be closed to the guest's user.
            yield from ("--dir", str(path.parent), "--ro-bind", str(path), str(path))
    for folder in _hidden(hide, needed=[Path(path).resolve() for path in wanted]):
        for mount, source in mounts.items():
            if folder.is_relative_to(source):
                inside = str(mount / folder.relative_to(source))
                yield from ("--tmpfs", inside, "--remount-ro", inside)
    yield from ("--dir", "/opt/k3/bin")
    for name in ("python", "python3"):
        yield from ("--symlink", str(PYTHON), f"/opt/k3/bin/{name}")


def _hidden(hide: Sequence[str], needed: Sequence[Path]) -> list[Path]:
    """An image often keeps its project under /usr, so the folders of this run are among them."""
    asked = {Path(path).resolve() for path in hide}
    own = (Path(__file__).parents[1], Path.cwd(), Path(os.environ.get("K3_HOME", ".")))
    hidden: list[Path] = []
    for folder in sorted(asked | {path.resolve() for path in own if path.is_dir()}):
        inside = next((path for path in needed if path.is_relative_to(folder)), None)
        if inside and folder in asked:
            raise UserError(f"compute.sandbox.hide: {folder} holds {inside}, which must be shown")
        if not inside and not any(map(folder.is_relative_to, hidden)):
            hidden.append(folder)
    return hidden
