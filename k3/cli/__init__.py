"""The `k3` command. Each module is one command, and imports what is slow only when it runs."""

import k3.local  # noqa: F401
