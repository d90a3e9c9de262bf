"""Flyte tasks. Each one calls one function of the library."""

import signal
import threading

import k3.local  # noqa: F401  # isort: skip
import flytekit  # noqa: F401

# That import makes Ctrl-C exit with status 1, before a stage can say what it has saved.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)
