"""Isolation by bubblewrap: new namespaces for every command, and a seccomp filter."""

import errno
import json
import os
import platform
import shutil
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from k3.errors import UserError
from k3.sandbox.process import GUEST, PACKAGES, PYTHON, VENV, Fresh, Guest
from k3.sandbox.sandbox import Command, Limits, SandboxError

# A filter of the system calls that would get round the limits, or that no task needs.

# Each call's number on x86-64 and on 64-bit Arm.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CLONE, _PRLIMIT = (56, 220), (302, 261)
_MISSING = {
    # Memory that belongs to no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    # A new user namespace could mount a disk of any size. The C library falls back to `clone`.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Parts of the kernel that namespaces do not divide.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_CLONE_NEWUSER, _X32 = 0x10000000, 0x40000000


def program(machine: str) -> bytes | None:
    """Classic BPF; None for a processor whose calls are not listed."""
    if machine not in _MACHINES:
        return None
    column, architecture = _MACHINES[machine]
    missing = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    # An instruction is an operation, how many to skip if true and if false, and an operand.
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), missing]
    code += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32), missing]
    for numbers in _MISSING.values():
        code += [(_IF_EQUAL, 0, 1, numbers[column]), missing]
    # `prlimit` on another process could starve the guest, and so get a lost episode masked.
    for numbers, bits in ((_CLONE, _CLONE_NEWUSER), (_PRLIMIT, 0xFFFFFFFF)):
        code += [
            (_IF_EQUAL, 0, 4, numbers[column]),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_IF_ANY_BIT, 0, 1, bits),
            (_RETURN, 0, 0, _FAIL | errno.EPERM),
            (_RETURN, 0, 0, _ALLOW),
        ]
    code.append((_RETURN, 0, 0, _ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)


# Isolation by bubblewrap: new namespaces for every command, on a disk that exists in memory.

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
        self.filter = program(platform.machine())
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
