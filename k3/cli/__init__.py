"""The `k3` command. A command imports what is slow only when it runs."""

import k3.local  # noqa: F401
