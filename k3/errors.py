"""The exceptions that tell a user's mistake from a fault that may pass, and how they are shown."""

import logging
from collections.abc import Iterator


class UserError(Exception):
    """A mistake in a user's input. Its message names the file, the place and the cause."""


class Diverged(UserError):
    """Training met a loss or a gradient that is not finite."""


class InfrastructureError(Exception):
    """A sandbox, a judge or a server failed. It is retried or masked, and is never a reward."""


class Stopped(BaseException):
    """After SIGTERM. Like `KeyboardInterrupt` it is no `Exception`, so no handler swallows it."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it. Libraries wrap each other's."""
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def visible(text: str) -> str:
    """With control characters spelt out, so that no file's name or record steers the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


class _VisibleWarnings(logging.Handler):
    """Each of k3's log records passes here first, and goes on to the program's own handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = visible(record.getMessage()), ()
        if logging.lastResort and not logging.getLogger().handlers:
            logging.lastResort.handle(record)


logging.getLogger("k3").addHandler(_VisibleWarnings())
