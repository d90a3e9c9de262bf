"""The first process in a sandbox: lays out the files, runs a command, and reports.

It is never imported. It starts for most commands, so it imports only what is nearly free.
Under bubblewrap it is process 1, which a program can neither signal nor, here, inspect.
"""

import _signal as signal  # type: ignore[import-not-found]
import errno
import marshal
import os
import resource
import select
import sys
import time

HOST = 0
NOBODY = 65534
POLL_SECONDS = 0.05
MOST_FILES = 10_000
LONGEST_PATH = 1024
PR_SET_DUMPABLE = 4


def protect() -> None:
    from _ctypes import call_function, dlopen, dlsym

    # If the machine runs out of memory, this goes before the trainer.
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    # The kernel holds root to no limit on processes.
    if os.getuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    libc = dlopen(None)  # type: ignore[arg-type]
    if call_function(dlsym(libc, "prctl"), (PR_SET_DUMPABLE, 0, 0, 0, 0)):
        raise OSError("prctl failed")
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def lay_out(files: dict[str, bytes]) -> bool:
    """False if they do not fit. A file's mode is not kept, so each may be executed."""
    try:
        for path, data in files.items():
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            if not path.endswith("/"):
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
                    file.write(data)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        return False
    return True


def listing(isolated: bool) -> list[list[str]]:
    """Of every folder in which a program can write."""
    folders = [".", "..", os.environ["TMPDIR"]] + ["/dev/shm"] * isolated
    try:
        return [os.listdir(folder) for folder in folders]
    except OSError:
        return []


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
    sys.path.insert(0, "")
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
        (source, feed), (out, out_end), (err, err_end) = os.pipe(), os.pipe(), os.pipe()
        self.earlier = sum(os.times()[2:4])
        self.pid = os.fork()
        if not self.pid:
            try:
                os.setsid()
                signal.set_wakeup_fd(-1)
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
        for end in (feed, out, err):
            os.set_blocking(end, False)
        self.output = {out: bytearray(), err: bytearray()}
        self.reading, self.feeding = [out, err], [feed]
        self.status: int | None = None
        self.cpu_seconds = 0.0

    def watch(self, stdin: bytes, alarm: int) -> str:
        """Until it ends or passes a limit, which is then named. `alarm` rings when a child ends."""
        unsent = memoryview(stdin)
        started = polled = time.monotonic()
        while self.reap(os.WNOHANG) and self.status is None:
            ends = [HOST, alarm, *self.reading]
            readable, writable, _ = select.select(ends, self.feeding, [], POLL_SECONDS)
            # The host sends nothing during a command, so this is its end.
            if HOST in readable:
                return "time"
            for end in readable:
                os.read(alarm, 4096) if end == alarm else self.read(end)
            if writable:
                unsent = self.feed(unsent)
            now = time.monotonic()
            if self.overflows():
                return "output"
            if now - started > self.limits["wall_seconds"]:
                return "time"
            if self.isolated and now - polled > POLL_SECONDS:
                polled, (seconds, memory) = now, usage()
                if seconds - self.earlier > self.limits["cpu_seconds"]:
                    return "time"
                if memory > self.limits["memory_bytes"]:
                    return "memory"
        return "time" if self.cpu_seconds > self.limits["cpu_seconds"] else ""

    def feed(self, unsent: memoryview) -> memoryview:
        try:
            unsent = unsent[os.write(self.feeding[0], unsent[: 2**16]) :]
        except BlockingIOError:
            return unsent
        except BrokenPipeError:
            unsent = unsent[:0]
        if not unsent:
            os.close(self.feeding.pop())
        return unsent

    def read(self, end: int) -> None:
        try:
            data = os.read(end, 2**16)
        except BlockingIOError:  # A program can open its own pipe, and get there first.
            return
        self.output[end] += data
        if not data:
            self.reading.remove(end)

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
        # From process 1 of a namespace, -1 is all the others in that namespace.
        targets = [-1] if self.isolated and os.getpid() == 1 else [-self.pid]
        for target in targets + [self.pid] * (self.status is None):
            try:
                os.kill(target, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                continue
        self.reap(0)
        while not self.overflows() and (readable := select.select(self.reading, [], [], 0)[0]):
            self.read(readable[0])
        for end in (*self.output, *self.feeding):
            os.close(end)


def serve() -> None:
    sys.path.remove("")  # The working folder is the model's.
    alarm, bell = os.pipe()
    os.set_blocking(bell, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    pristine = None
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        argv, files, stdin, limits, isolated = marshal.loads(sys.stdin.buffer.read(size))
        if pristine is None:
            if isolated:
                protect()
            # A folder of the guest's own, so that it can undo what a program does to its mode.
            os.mkdir("work")
            os.chdir("work")
            work = os.open(".", os.O_RDONLY)
            pristine = listing(isolated)
        status, exceeded, output, folder = 1, "disk", [b"", b""], []
        if lay_out(files):
            child = Child(argv, limits, isolated)
            exceeded = child.watch(stdin, alarm)
            child.finish()
            status, output = child.status or 0, [bytes(data) for data in child.output.values()]
            exceeded = exceeded or "output" * child.overflows()
            try:
                os.fchmod(work, 0o700)
                folder = gather(limits["disk_bytes"])
            except OSError:
                exceeded = "disk"
        stdout = output[0][: limits["output_bytes"]]
        stderr = output[1][: limits["output_bytes"] - len(stdout)]
        untouched = b"y" * (listing(isolated) == pristine)
        fields = [b"%d" % status, exceeded.encode(), untouched, stdout, stderr, *folder]
        framed = (len(field).to_bytes(8) + field for field in fields)
        sys.stdout.buffer.write(len(fields).to_bytes(8) + b"".join(framed))
        sys.stdout.flush()


if __name__ == "__main__":
    serve()
