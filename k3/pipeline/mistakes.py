"""How a mistake or a fault ends a process: with one message and no traceback."""

import errno
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from k3.errors import InfrastructureError, UserError, visible
from k3.pipeline.job import Stopped
from k3.records.storage import StoreFault

RESUMES = "finished stages and the last checkpoint are kept, so the same run resumes from there"


def passing_fault(error: BaseException) -> str | None:
    """The message for a fault of the machine, after which trying again makes sense."""
    if isinstance(error, Stopped):
        return f"stopped by SIGTERM; {RESUMES}"
    # Rust and Arrow report a full disk in exceptions of their own, but in the system's words.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        file = f" at {error.filename}" if isinstance(error, OSError) and error.filename else ""
        return f"the disk is full{file}; make room for the store and K3_HOME; {RESUMES}"
    if isinstance(error, StoreFault | InfrastructureError | ChildProcessError):
        return f"{error}; {RESUMES}"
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
