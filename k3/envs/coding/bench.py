"""Builds a kernel, checks it and times it. It runs in the sandbox.

The kernel runs in a worker, which stops itself after each call. This process writes the inputs and
reads the output only while the worker is stopped, and takes the worker's processor time from the
system. So a kernel can neither report its own time nor be charged for a busy machine's queue.
"""

import ctypes
import json
import mmap
import os
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]

PR_SET_DUMPABLE = 4
TIMED_CALLS = 5
# Of the error's root mean square to the output's. Single precision gives under 2e-6; ten bits of
# mantissa (half precision, TF32) give 2e-4, and eight-bit formats some 3e-2.
EXACT, APPROXIMATE = 2e-5, 0.1
PAGE = 4096
WORKER = """
import ctypes, mmap, os, resource, signal, struct, sys
arena, count = mmap.mmap(int(sys.argv[1]), 0), int(sys.argv[2])
base = ctypes.addressof(ctypes.c_char.from_buffer(arena))
resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
kernel = ctypes.CDLL("./kernel.so").kernel
while True:
    os.kill(os.getpid(), signal.SIGSTOP)
    n, *offsets = struct.unpack_from(f"{count + 1}q", arena)
    kernel(*[ctypes.c_void_p(base + offset) for offset in offsets], n)
"""


class Rejection(Exception):
    """A verdict, and a sentence for the model."""


def sample(distribution: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if distribution == "uniform":
        return rng.random(shape, np.float32)
    values = rng.standard_normal(shape, np.float32)
    transforms: dict[str, Callable[[Array], Array]] = {
        "normal": lambda x: x,
        "wide": lambda x: 6 * x,
        "unit": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
        "log-decay": lambda x: -5 / (1 + np.exp(5 - 2 * x)),
    }
    return transforms[distribution](values)


class Bench:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.rng = request, np.random.default_rng()
        scope: dict[str, Any] = {"np": np}
        exec(request["reference"], scope)
        self.reference: Callable[..., Array] = scope["reference"]
        self.spans = [-(-4 * int(np.prod(s)) // PAGE) * PAGE for s in self.shapes(request["n"])]

    def shapes(self, n: int) -> list[tuple[int, ...]]:
        written = [shape for shape, _ in self.request["inputs"]] + [self.request["output"]]
        return [eval(f"{shape},", self.request["sizes"] | {"n": n}) for shape in written]

    def roofline(self) -> float:
        """Seconds at the rate of this core's matrix products or of its copies, the slower."""
        matrix, block = np.ones((384, 384), np.float32), np.ones(sum(self.spans) // 2, np.uint8)
        product, copy = np.empty_like(matrix), np.empty_like(block)
        flops = eval(self.request["flops"], self.request["sizes"] | {"n": self.request["n"]})
        computing = fastest(lambda: np.matmul(matrix, matrix, out=product)) * flops / (2 * 384**3)
        return float(max(computing, fastest(lambda: np.copyto(copy, block))))

    def measure(self) -> float:
        with tempfile.TemporaryFile() as file:
            file.truncate(PAGE + 2 * sum(self.spans))
            self.arena = mmap.mmap(file.fileno(), 0)
            argv = [sys.executable, "-S", "-c", WORKER, str(file.fileno()), str(len(self.spans))]
            null = subprocess.DEVNULL
            self.worker = subprocess.Popen(
                argv, stdin=null, stdout=null, stderr=null, pass_fds=[file.fileno()]
            )
        try:
            self.wait()
            return self.calls(self.request["n"])
        finally:
            self.worker.kill()

    def calls(self, n: int) -> float:
        self.call(n, PAGE, "wrong", "Its output differs from the reference")
        stale = "cached inputs", "It is right at first, and wrong for new values at those addresses"
        seconds = statistics.median(self.call(n, PAGE, *stale) for _ in range(TIMED_CALLS))
        moved = "replay", "It is wrong once the arrays move, or `n` changes"
        self.call(int(self.rng.integers(n // 2, n)) | 1, PAGE + sum(self.spans), *moved)
        return seconds

    def call(self, n: int, start: int, verdict: str, sentence: str) -> float:
        """On new values, with the arrays from `start`. Returns its seconds, or raises the fault."""
        shapes = self.shapes(n)
        offsets = [start + sum(self.spans[:index]) for index in range(len(shapes))]
        *arrays, out = (
            np.ndarray(shape, np.float32, self.arena, offset)
            for shape, offset in zip(shapes, offsets, strict=True)
        )
        kinds = [kind for _, kind in self.request["inputs"]]
        inputs = [sample(kind, shape, self.rng) for kind, shape in zip(kinds, shapes, strict=False)]
        expected = self.reference(*(values.astype(np.float64) for values in inputs))

        before = self.clock()
        for array, values in zip(arrays, inputs, strict=True):
            array[:] = values
        out[:] = np.nan
        struct.pack_into(f"{len(offsets) + 1}q", self.arena, 0, n, *offsets)
        os.kill(self.worker.pid, signal.SIGCONT)
        self.wait()
        found = out.astype(np.float64)
        seconds = self.clock() - before

        error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        if EXACT < error < APPROXIMATE:
            verdict, sentence = "reduced precision", "Its output is near the reference, not at it"
        if not error <= EXACT:
            raise Rejection(verdict, f"{sentence}: the relative error is {error:.1e}.")
        return seconds

    def wait(self) -> None:
        status = os.waitpid(self.worker.pid, os.WUNTRACED)[1]
        if not os.WIFSTOPPED(status):
            self.worker.returncode = code = os.waitstatus_to_exitcode(status)
            how = signal.strsignal(-code) if code < 0 else f"status {code}"
            raise Rejection("crash", f"It could not be loaded, or it ended its process ({how}).")

    def clock(self) -> float:
        """The worker's, by the number that Linux's clock_getcpuclockid gives."""
        return time.clock_gettime(~self.worker.pid << 3 | 2)


def fastest(work: Callable[[], object]) -> float:
    def seconds() -> float:
        started = time.thread_time()
        work()
        return time.thread_time() - started

    return min(seconds() for _ in range(TIMED_CALLS))


def main() -> dict[str, Any]:
    if ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("prctl failed")
    request = json.load(sys.stdin)
    bench = Bench(request)
    roofline = bench.roofline()
    subprocess.run([request["build"][0], "--version"], check=True, capture_output=True)
    print("ready", flush=True)
    built = subprocess.run(request["build"], stdin=subprocess.DEVNULL, capture_output=True)
    if built.returncode:
        return {"verdict": "no build", "detail": built.stderr.decode(errors="replace")[:4000]}
    try:
        with np.errstate(all="ignore"):
            return {"verdict": "right", "seconds": bench.measure(), "roofline": roofline}
    except Rejection as fault:
        return {"verdict": fault.args[0], "detail": fault.args[1]}


if __name__ == "__main__":
    print(json.dumps(main()))
