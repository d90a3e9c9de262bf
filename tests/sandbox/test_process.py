import sys

import pytest

from k3.sandbox import Limits, run_python


def test_a_program_runs_in_an_empty_folder_without_the_callers_environment(monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    execution = run_python("import os; print(os.listdir(), 'SECRET' in os.environ, 'é')")
    assert (execution.output, execution.succeeded) == ("['main.py'] False é\n", True)


@pytest.mark.parametrize(
    ("source", "limits"),
    [
        ("while True: pass", Limits(cpu_seconds=1)),
        ("import time; time.sleep(600)", Limits(wall_seconds=0.3)),
        ("while True: print('x' * 999)", Limits(output_bytes=5000)),
    ],
)
def test_a_runaway_program_is_stopped(source, limits):
    execution = run_python(source, limits)
    assert not execution.succeeded
    assert len(execution.output) <= limits.output_bytes


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no limit on the address space")
def test_memory_is_limited():
    assert run_python("bytearray(2**24)").succeeded
    assert not run_python("bytearray(2**29)").succeeded
