"""How a user's mistake ends a process: with one message, status 2 and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from k3.errors import UserError


@contextmanager
def exit_on_mistake() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"k3: {error}", file=sys.stderr)
        # Not an Exception, so Flyte neither rewords it nor prints its frames.
        raise SystemExit(2) from None
