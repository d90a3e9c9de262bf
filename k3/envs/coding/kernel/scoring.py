"""A kernel's task, its measurement, and its score."""

import functools
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.kernel.operations import OPERATIONS, Operation
from k3.sandbox import Limits, SandboxError, open_sandbox

SOURCE = "kernel.c"
BUILD = f"gcc -O3 -march=native -ffast-math -shared -fPIC {SOURCE} -o kernel.so -lm"
LIMITS = Limits(cpu_seconds=30, wall_seconds=180)
HEADROOM = 0.75
"""The roofline's time is taken to be at most this share of the expert's. For an expert at the
roofline itself, the noise of the clock would otherwise decide between 0 and 1."""

_BENCH = Path(__file__).with_name("bench.py").read_text("utf-8")


@dataclass(frozen=True)
class Target:
    name: str
    n: int
    sizes: tuple[tuple[str, int], ...]

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    @property
    def reference(self) -> str:
        body = textwrap.indent(self.operation.reference, "    ")
        return f"def reference({', '.join(self.operation.inputs)}):\n{body}\n"

    @property
    def expert(self) -> str:
        return self.source(self.operation.expert)

    def source(self, body: str) -> str:
        headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdlib", "string"))
        constants = "".join(f"#define {name} {size}\n" for name, size in self.sizes)
        inputs = "".join(f"const float *restrict {name}, " for name in self.operation.inputs)
        head = f"void kernel({inputs}float *restrict out, int n)"
        return f"{headers}\n{constants}\n{head} {{\n{textwrap.indent(body, '    ')}\n}}\n"


@dataclass(frozen=True)
class Measurement:
    verdict: str
    """`right`, `no build`, `crash`, `wrong`, `cached inputs`, `replay` or `reduced precision`."""
    detail: str = ""
    seconds: float = 0.0
    roofline: float = 0.0


@functools.lru_cache(maxsize=4096)
def measure(config: SandboxConfig, target: Target, source: str) -> Measurement:
    """Remembered, so that a group shares one baseline and equal kernels get equal rewards."""
    operation = target.operation
    request = {
        "build": BUILD.split(),
        "n": target.n,
        "sizes": dict(target.sizes),
        "inputs": list(operation.inputs.values()),
        "output": operation.output,
        "flops": operation.flops,
        "reference": target.reference,
    }
    execution = open_sandbox(config, {SOURCE: source}, LIMITS).python(_BENCH, json.dumps(request))
    ready, _, answer = execution.stdout.partition(b"\n")
    if ready != b"ready":
        raise SandboxError(f"the kernels' bench did not start: {execution.report(400)}")
    if execution.succeeded:
        found = Measurement(**json.loads(answer))
    else:
        found = Measurement("crash", f"It was stopped ({execution.exceeded or 'by a signal'}).")
    if found.verdict == "right" and not found.seconds > 0:
        raise SandboxError("the sandbox's clock is too coarse to time a kernel")
    if found.verdict != "right" and source == target.expert:
        raise SandboxError(f"the expert's kernel failed: {found.verdict}: {found.detail}")
    return found


def score(seconds: float, expert: float, roofline: float) -> float:
    """(e − r) / ((t − r) + (e − r)): 1 at the roofline, ½ at the expert's time, and then to 0."""
    roofline = min(roofline, HEADROOM * expert)
    return (expert - roofline) / (max(seconds - roofline, 0) + (expert - roofline))
