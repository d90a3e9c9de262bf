"""Flyte tasks. Each one calls one function of the library."""

import k3.local  # noqa: F401
