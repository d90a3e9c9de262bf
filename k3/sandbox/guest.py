# ruff: noqa: PTH
"""The first process in a sandbox: lays out the files, runs one command, and reports.

It is never imported. It starts for every command, so it imports only what is nearly free.
Under bubblewrap it is process 1, which a program can neither signal nor, here, inspect.
"""

import _signal as signal  # type: ignore[import-not-found]
import marshal
import os
import resource
import select
import sys
import time

NOBODY = 65534
POLL_SECONDS = 0.05
MOST_FILES = 10_000
LONGEST_PATH = 1024
PR_SET_PDEATHSIG, PR_SET_DUMPABLE = 1, 4


def protect() -> None:
    from _ctypes import call_function, dlopen, dlsym  # type: ignore[attr-defined]

    # The kernel holds root to no limit on processes.
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    prctl = dlsym(dlopen(None), "prctl")
    for option, value in ((PR_SET_DUMPABLE, 0), (PR_SET_PDEATHSIG, signal.SIGKILL)):
        if call_function(prctl, (option, value, 0, 0, 0)):
            raise OSError("prctl failed")
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def lay_out(files: dict[str, bytes]) -> None:
    for path, data in files.items():
        if folder := os.path.dirname(path):
            os.makedirs(folder, exist_ok=True)
        if not path.endswith("/"):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
                file.write(data)


def gather(room: int) -> list[bytes]:
    """Paths and contents in turn. Links and pipes are left out; too much raises `OSError`."""
    fields: list[bytes] = []
    folders, count = [b"./"], 0
    while folders:
        folder = folders.pop()
        os.chmod(folder, 0o700)
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        count += len(entries)
        if not entries and folder != b"./":
            fields += [folder[2:], b""]
        for entry in entries:
            if count > MOST_FILES or len(entry.path) > LONGEST_PATH:
                raise OSError
            if entry.name.decode(errors="replace").encode() != entry.name:
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path + b"/")
            elif entry.is_file(follow_symlinks=False):
                if (room := room - entry.stat().st_size) < 0:
                    raise OSError
                os.chmod(entry.path, 0o600)
                with open(entry.path, "rb") as file:
                    fields += [entry.path[2:], file.read()]
    return fields


def become(argv: tuple[str, ...], limits: dict[str, float], isolated: bool) -> None:
    """In the child. It never returns."""
    caps = {"CPU": limits["cpu_seconds"] + 1, "FSIZE": limits["disk_bytes"], "CORE": 0}
    if sys.platform != "darwin":
        # Not the address space, of which a browser reserves terabytes.
        caps["DATA"] = limits["memory_bytes"]
    # Outside a user namespace the kernel counts all of the user's processes.
    if isolated or limits["processes"] == 1:
        caps["NPROC"] = limits["processes"] + 1
    for name, cap in caps.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(kind)[1]
        value = int(cap if hard == resource.RLIM_INFINITY else min(cap, hard))
        resource.setrlimit(kind, (value, value))
    if len(argv) == 4 and argv[:3] == ("python", "-S", "-c"):
        # This process is such an interpreter already.
        interpret(argv[3])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], argv)


def interpret(source: str) -> None:
    status = 0
    try:
        exec(compile(source, "<string>", "exec"), {"__name__": "__main__"})
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def usage() -> tuple[float, int]:
    """CPU seconds and resident bytes of all that the command started."""
    ticks = memory = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                times = file.read().rpartition(b")")[2].split()[11:15]
            with open(f"/proc/{pid}/status", "rb") as file:
                sizes = [line for line in file if line.startswith((b"RssAnon", b"RssShmem"))]
        except OSError:  # It has just ended.
            continue
        ticks += sum(map(int, times[2:] if pid == "1" else times))
        memory += 0 if pid == "1" else sum(int(line.split()[1]) * 1024 for line in sizes)
    return ticks / os.sysconf("SC_CLK_TCK"), memory


class Child:
    def __init__(self, argv: tuple[str, ...], limits: dict[str, float], isolated: bool) -> None:
        self.limits, self.isolated = limits, isolated
        (source, self.feed), (out, out_end), (err, err_end) = os.pipe(), os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                for number, end in enumerate((source, out_end, err_end)):
                    os.dup2(end, number)
                os.closerange(3, 256)
                become(argv, limits, isolated)
            except BaseException as error:
                os.write(2, f"{argv[0]}: {error}\n".encode(errors="replace"))
            finally:
                os._exit(127)
        for end in (source, out_end, err_end):
            os.close(end)
        self.output = {out: bytearray(), err: bytearray()}
        self.open = [out, err]
        self.status: int | None = None
        self.cpu_seconds = 0.0

    def watch(self, stdin: bytes) -> str:
        """Until it ends or passes a limit, which is then named."""
        alarm, bell = os.pipe()
        for end in (bell, self.feed):
            os.set_blocking(end, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        unsent, feeding = memoryview(stdin), [self.feed]
        started = polled = time.monotonic()
        while self.reap(os.WNOHANG) and self.status is None:
            readable, writable, _ = select.select([alarm, *self.open], feeding, [], POLL_SECONDS)
            for end in readable:
                os.read(alarm, 4096) if end == alarm else self.read(end)
            if writable:
                try:
                    unsent = unsent[os.write(self.feed, unsent[: 2**16]) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                if not unsent:
                    os.close(feeding.pop())
            now = time.monotonic()
            if self.overflows():
                return "output"
            if now - started > self.limits["wall_seconds"]:
                return "time"
            if self.isolated and now - polled > POLL_SECONDS:
                polled, (seconds, memory) = now, usage()
                if seconds > self.limits["cpu_seconds"]:
                    return "time"
                if memory > self.limits["memory_bytes"]:
                    return "memory"
        return "time" if self.cpu_seconds > self.limits["cpu_seconds"] else ""

    def read(self, end: int) -> None:
        self.output[end] += (data := os.read(end, 2**16))
        if not data:
            self.open.remove(end)

    def overflows(self) -> bool:
        return sum(map(len, self.output.values())) > self.limits["output_bytes"]

    def reap(self, options: int) -> bool:
        """Orphans too. False once there is no process left."""
        try:
            while (ended := os.wait4(-1, options))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
                    self.cpu_seconds = ended[2].ru_utime + ended[2].ru_stime
        except ChildProcessError:
            return False
        return True

    def finish(self) -> None:
        try:  # noqa: SIM105
            # From process 1 of a namespace, -1 is all the others in that namespace.
            os.kill(-1 if os.getpid() == 1 and self.isolated else -self.pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            pass
        self.reap(0)
        while not self.overflows() and (readable := select.select(self.open, [], [], 0)[0]):
            self.read(readable[0])


def main() -> None:
    argv, files, stdin, limits, isolated = marshal.loads(sys.stdin.buffer.read())
    if isolated:
        protect()
        # A folder of the guest's own, so that it can undo whatever a program does to its mode.
        os.mkdir("work")
        os.chdir("work")
    try:
        lay_out(files)
    except OSError as error:
        if error.errno != 28:  # ENOSPC
            raise
        return answer([b"1", b"disk", b"", b""])
    child = Child(argv, limits, isolated)
    exceeded = child.watch(stdin)
    child.finish()
    exceeded = exceeded or ("output" if child.overflows() else "")
    try:
        folder = gather(limits["disk_bytes"])
    except OSError:
        folder, exceeded = [], "disk"
    stdout, stderr = (bytes(data[: limits["output_bytes"]]) for data in child.output.values())
    stderr = stderr[: limits["output_bytes"] - len(stdout)]
    return answer([str(child.status).encode(), exceeded.encode(), stdout, stderr, *folder])


def answer(fields: list[bytes]) -> None:
    sys.stdout.buffer.write(b"".join(len(field).to_bytes(8) + field for field in fields))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
