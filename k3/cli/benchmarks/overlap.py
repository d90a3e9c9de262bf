"""How much of two ranks' traffic lies behind computation, by PyTorch's profiler.

A transfer lasts from when both ranks have begun it until it ends, so waiting for a slower rank is
no part of it. Each counts by its bytes. The targets are the shares that `k3 plan` counts on.
"""

import functools
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute, ParallelConfig
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.pipeline.ranks import call_on_ranks
from k3.pipeline.sizing.cost import OVERLAP
from k3.records.batch import Example
from k3.train import Learner, loading
from k3.train.next_token import NextToken

STEPS = 5
BLOCKING = 0.02
"""The most that the trace may find behind traffic that is waited for at once: its control."""
SHAPE = ModelConfig.model_validate(
    {
        "vocab_size": 512,
        "width": 256,
        "layers": 4,
        "block_size": 2,
        "dense_hidden": 1024,
        "mtp": False,
        "kda": {"heads": 4, "head_dim": 64},
        "mla": {"heads": 4, "kv_rank": 64, "key_dim": 64, "shared_key_dim": 32, "value_dim": 64},
        "moe": {"experts": 16, "chosen": 8, "shared": 2, "hidden": 512, "latent": 128},
    }
)


@dataclass(frozen=True)
class Case:
    parallel: Mapping[str, int]
    tokens: int
    """Of a sequence, which is also a micro-batch."""
    sequences: int
    transfers: tuple[str, ...] = ("gloo:",)
    """How the names begin of those that lie along the axis."""


CASES = {
    "expert": Case({"expert": 2}, 2048, 2, ("gloo:all_to_all",)),
    "ring": Case({"context": 2}, 4096, 1, ("gloo:recv",)),
    "pipeline": Case({"pipeline": 2, "virtual_stages": 2}, 512, 16, ("gloo:recv",)),
    "zero 1": Case({"data": 2}, 256, 4),
    "zero 2": Case({"data": 2, "zero": 2}, 256, 4),
    "zero 3": Case({"data": 2, "zero": 3}, 1024, 4),
}


@dataclass(frozen=True)
class Span:
    """In microseconds, by the machine's clock."""

    start: float
    end: float
    bytes: int = 0


@dataclass(frozen=True)
class Trace:
    """Of one rank."""

    transfers: Mapping[str, Sequence[Span]]
    """By operation, in order."""
    computing: Sequence[Span]
    """The main thread's operators and kernels. None lies within another."""

    def share(self, start: float, end: float) -> float:
        inside = (min(end, span.end) - max(start, span.start) for span in self.computing)
        return sum(max(0, length) for length in inside) / (end - start) if end > start else 0


def measure(compute: Compute) -> Iterator[Ratio]:
    """On the CPU, whatever the site's device."""
    two = Compute(threads=1, parallel=ParallelConfig(data=2))
    for name, shares in call_on_ranks(two, functools.partial(_run, CASES, STEPS)).items():
        detail = f"from {min(shares):.2f} to {max(shares):.2f} in {len(shares)} steps"
        target, blocks = OVERLAP.get(name, BLOCKING), name not in OVERLAP
        yield Ratio(f"overlap: {name}", median(shares), target, detail, at_most=blocks)


def overlap(first: Trace, second: Trace, names: tuple[str, ...]) -> float:
    """The share of the bytes that travel while a rank that needs them computes."""
    hidden = total = 0.0
    for own, other in ((first, second), (second, first)):
        for name, spans in own.transfers.items():
            if not name.startswith(names) or name == "gloo:send":
                continue
            partners = other.transfers[name.replace("recv", "send")]
            for span, partner in zip(spans, partners, strict=True):
                size = span.bytes + partner.bytes
                hidden += size * own.share(max(span.start, partner.start), span.end)
                total += size
    return hidden / total


def _run(cases: Mapping[str, Case], steps: int) -> dict[str, list[float]]:
    shares = defaultdict(list)
    for name, case in cases.items():
        parallel = ParallelConfig.model_validate(case.parallel)
        compute = Compute(threads=1, micro_batch_tokens=case.tokens, parallel=parallel)
        learner = Learner(loading.fresh(SHAPE, compute, 0), OptimizerConfig(lr=1e-3), 99, compute)
        size = (1 + steps, case.sequences, case.tokens + 1)
        warm_up, *others = np.random.default_rng(0).integers(256, size=size)
        learner.step(NextToken(), list(map(Example, warm_up)))
        for sequences in others:
            with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
                learner.step(NextToken(), list(map(Example, sequences)))
            first, second = learner.mesh.world.gather(read(profiler))
            shares[name].append(overlap(first, second, case.transfers))
    return shares


def read(profiler: profile) -> Trace:
    with tempfile.TemporaryDirectory(prefix="k3-trace-") as folder:
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        trace = json.loads(file.read_text())
    functions = torch.autograd.Function.__subclasses__()
    kernels = {f.__name__ for f in functions if f.__module__.startswith("k3.kernels")}
    events = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    transfers, computing = defaultdict(list), [Span(0, 0)]
    for event in sorted(events, key=lambda event: event["ts"]):
        name, start = event["name"], event["ts"] + trace["baseTimeNanoseconds"] / 1000
        if name.startswith("gloo:"):
            # Everything large is fp32 here.
            size = 4 * sum(map(math.prod, event["args"]["Input Dims"]))
            transfers[name].append(Span(start, start + event["dur"], size))
        computes = name.startswith("aten::") or name.removesuffix("Backward") in kernels
        if computes and event["tid"] == event["pid"] and start >= computing[-1].end:
            computing.append(Span(start, start + event["dur"]))
    return Trace(transfers, computing)
