"""What a command in the site's sandbox costs, against starting a bare Python."""

import subprocess
from collections.abc import Iterator
from functools import partial

from k3.cli.benchmarks.ratio import Ratio, interleaved
from k3.config.compute import Compute
from k3.errors import UserError
from k3.sandbox import open_sandbox
from k3.sandbox.process import PYTHON

PROGRAM = ("-S", "-c", "print(1)")


def measure(compute: Compute) -> Iterator[Ratio]:
    try:
        fresh = {"a command": (open_sandbox(compute.sandbox), 2.5)}
    except UserError as error:
        print(f"only nano's commands are timed: {error}")
        fresh = {}
    sandboxes = fresh | {"a command of nano's": (open_sandbox(compute.sandbox, nano=True), 1.0)}
    for name, (sandbox, target) in sandboxes.items():
        seconds = interleaved(
            {
                "bare": lambda: subprocess.run([PYTHON, *PROGRAM], env={}, capture_output=True),
                "boxed": partial(sandbox.run, ["python", *PROGRAM]),
            },
            rounds=30,
        )
        bare, boxed = seconds["bare"], seconds["boxed"]
        detail = f"{boxed * 1e3:.1f} ms against {bare * 1e3:.1f} ms"
        yield Ratio(f"sandbox: {name} / bare Python", boxed / bare, target, detail, at_most=True)
