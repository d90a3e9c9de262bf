"""How a mistake or a fault ends a process: with one message and no traceback."""

import errno
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from k3.errors import InfrastructureError, UserError, causes, visible
from k3.pipeline.job import Stopped
from k3.records.storage import StoreFault

RESUMES = "finished stages and the last checkpoint are kept, so the same run resumes from there"
_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")
_SHORT_WRITE = re.compile(
    r"disk I/O error|unexpected pos|file write failed|requested and \d+ written"
)


def passing_fault(error: BaseException) -> str | None:
    """The message for a fault of the machine, after which trying again makes sense."""
    if isinstance(error, Stopped):
        return f"stopped by SIGTERM; {RESUMES}"
    if fault := _cannot_write(error):
        return f"{fault}; {RESUMES}"
    if isinstance(error, StoreFault | InfrastructureError | ChildProcessError):
        return f"{error}; {RESUMES}"
    return None


def _cannot_write(error: BaseException) -> str | None:
    """Rust, Arrow, PyTorch and SQLite have exceptions of their own for it, or wrap one."""
    largest = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    limited = largest != resource.RLIM_INFINITY
    for cause in causes(error):
        text = str(cause)
        file = f" at {cause.filename}" if isinstance(cause, OSError) and cause.filename else ""
        if os.strerror(errno.EFBIG) in text or (limited and _SHORT_WRITE.search(text)):
            limit = f"{largest:,} bytes (`ulimit -f`)" if limited else "its file system"
            return f"a file{file} would pass the size limit of {limit}; raise the limit"
        if any(words in text for words in _FULL):
            return f"the disk is full{file}; make room for the store and K3_HOME"
    return None


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    """`SystemExit` is no `Exception`, so Flyte neither rewords it nor prints its frames."""
    try:
        yield
    except (Exception, Stopped) as error:
        if fault := passing_fault(error):
            message, status = fault, 128 + signal.SIGTERM if isinstance(error, Stopped) else 1
        elif isinstance(error, UserError):
            message, status = str(error), 2
        else:
            raise
        print(f"k3: {visible(message)}", file=sys.stderr)
        raise SystemExit(status) from None
