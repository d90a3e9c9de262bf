"""`make gpu-check`: whether k3 computes rightly on this GPU, and how fast, in one JSON file.

It imports neither Flyte, MLflow nor `transformers`, so it runs beside whatever PyTorch is there.
"""

import argparse
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from k3.cli.benchmarks import parity
from k3.cli.benchmarks.workloads import (
    activation_dtype,
    best_seconds,
    kda_pass,
    new_model,
    training_step,
)
from k3.config import load_recipe, load_site
from k3.config.compute import Kernels
from k3.config.model import ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.kernels import dispatch
from k3.kernels.kda import kda_with_state
from k3.model import K3, Quantization
from k3.model.balance import QuantileBalancer
from k3.model.device import prepare
from k3.model.moe import pack_experts
from k3.model.size import peak_flops
from k3.records.batch import Example, Segment, Trajectory
from k3.rl.advantages import group_advantages, group_examples
from k3.rl.loss import PolicyLoss
from k3.train import Learner
from k3.train.next_token import NextToken

VERSION = 1
"""Of the file's format."""
LOG_PROB_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.05}
NEVER = -1
Figures = dict[str, Any]
"""A check's results. `ok` is false if they are wrong; being slow fails nothing."""


@dataclass(frozen=True)
class Sizes:
    recipe: str
    """Whose model the kernels are compared and timed at."""
    site: str
    lengths: tuple[int, ...]
    """Of the sequences on which the kernels are compared."""
    context: int
    sequences: int
    """In a training step, and decoded at once."""
    reply: int


FULL = Sizes("one-gpu", "gpu", (700, 1, 130, 65), 2048, 128, 64)
SMALL = Sizes("pico", "local", (18, 1), 32, 2, 4)


def _text_model(recipe: str) -> ModelConfig:
    return load_recipe(recipe).shape.model_copy(update={"mtp": False, "vision": None})


class Checks:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.shape = sizes, _text_model(sizes.recipe)
        self.compute = load_site(sizes.site).compute
        self.device = prepare(self.compute)
        self.has_fla = dispatch.describe(self.device.type) == "triton+fla"

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Figures]]]:
        torch.manual_seed(0)
        operations = parity.operations(self.shape, self.sizes.lengths, self.compute)
        for name, operation in operations.items():
            yield f"parity: {name}", partial(self.compare, operation, "triton")
        if self.has_fla:
            yield "parity: fla-core's kda", partial(self.compare, operations["kda"], "fla")
        yield "training", self.training
        yield "rl", self.rl
        yield "speed: kda", self.kda_speed
        yield "speed: training step", self.step_speed
        yield "speed: decoding", self.decoding_speed

    def compare(self, operation: parity.Operation, kernels: Kernels) -> Figures:
        errors = parity.errors(operation, kernels, self.compute)
        tolerance = parity.TOLERANCE[activation_dtype(self.compute)]
        return {"ok": all(e <= tolerance for e in errors), "errors": errors, "tolerance": tolerance}

    def training(self) -> Figures:
        """`pico` learns to count in sevens, from any start."""
        model, rng, steps = (
            new_model(_text_model("pico"), self.compute),
            np.random.default_rng(0),
            24,
        )
        learner = Learner(model, OptimizerConfig(lr=1e-2), steps, self.compute, QuantileBalancer())
        batches = (rng.integers(64, size=(steps, 8, 1)) + 7 * np.arange(33)) % 64
        losses = [learner.step(NextToken(), [*map(Example, rows)])["loss"] for rows in batches]
        return {"ok": losses[-1] < losses[0] / 4, "first_loss": losses[0], "last_loss": losses[-1]}

    def rl(self) -> Figures:
        """Under QAT, `pico` is rewarded for even token ids. Replies differ in length, so that
        decoding passes through batches of several sizes."""
        shape = _text_model("pico").model_copy(update={"vocab_size": 32})
        model, policy, steps = new_model(shape, self.compute), PolicyConfig(), 12
        model.quantize(Quantization(weights=True))
        learner = Learner(model, OptimizerConfig(lr=2e-2), steps, self.compute)
        engine, rewards, gaps = BuiltinEngine(model, self.compute), [], []
        requests = [Request([1, 2, 3], 4 + index % 4) for index in range(96)]
        for step in range(steps):
            engine.load_weights(model.state_dict())
            group = []
            for done in engine.generate(requests, Sampling(NEVER, seed=step)):
                segment = Segment(experts=done.experts)
                segment.add_given([1, 2, 3])
                segment.add_sampled(done.tokens, done.log_probs.tolist(), step)
                group.append(Trajectory([segment], fmean(t % 2 == 0 for t in done.tokens)))
            scores = [trajectory.reward for trajectory in group]
            rewards.append(fmean(scores))
            if any(advantages := group_advantages(scores, policy)):
                examples = group_examples(group, advantages)
                loss = PolicyLoss.over(examples, policy, requests[-1].max_tokens)
                gaps.append(learner.step(loss, examples, share_prefixes=True)["log_prob_gap"])
        agrees = all(gap < LOG_PROB_GAP[activation_dtype(self.compute)] for gap in gaps)
        learns = rewards[-1] > rewards[0] + 0.25
        return {"ok": agrees and learns, "rewards": rewards, "log_prob_gap": max(gaps)}

    def kda_speed(self) -> Figures:
        """Forward and backward on eight contexts' tokens: as eight sequences, and as one."""

        def kda_in(kernels: Kernels, *inputs: Any) -> tuple[Tensor, Tensor]:
            with parity.using(kernels, self.compute):
                return kda_with_state(*inputs)

        rivals: dict[str, Kernels] = {"k3": "auto" if self.device.type == "cpu" else "triton"}
        rivals |= {"fla-core": "fla"} if self.has_fla else {"pytorch": "torch"}
        figures, context = {}, self.sizes.context
        for lengths in ([context] * 8, [8 * context]):
            works = {
                name: kda_pass(partial(kda_in, kernels), self.shape.kda, lengths, self.compute)
                for name, kernels in rivals.items()
            }
            seconds = best_seconds(works, 5, self.compute)
            ours, theirs = seconds.values()
            rates = {name: sum(lengths) / value for name, value in seconds.items()}
            key = f"{len(lengths)} x {lengths[0]} tokens"
            figures[key] = {"tokens_per_second": rates, "ratio": theirs / ours}
        return figures

    @cached_property
    def model(self) -> K3:
        return new_model(self.shape, self.compute)

    def step_speed(self) -> Figures:
        sequences, context = self.sizes.sequences, self.sizes.context
        tokens = torch.randint(self.shape.vocab_size, (sequences, context + 1))
        step = training_step(self.model, tokens, self.compute)
        rate = sequences * context / best_seconds({"step": step}, 3, self.compute)["step"]
        peak = peak_flops(self.device, self.compute.precision)
        mfu = rate * self.model.flops_per_token(context) / peak
        return {"tokens_per_second": rate, "peak_flops": peak, "mfu": mfu}

    def decoding_speed(self) -> Figures:
        """Tokens a second, for one sequence and for many. On a CPU no pass is a graph."""
        figures = {"eager": self._decoding(graphs=False), "graphs": self._decoding(graphs=True)}
        pack_experts(self.model)
        return figures | {"graphs, MXFP4 experts": self._decoding(graphs=True)}

    def _decoding(self, *, graphs: bool) -> dict[str, float]:
        config = self.compute.engine.model_copy(update={"cuda_graphs": graphs})
        compute, rates = self.compute.model_copy(update={"engine": config}), {}
        engine, passes = BuiltinEngine(self.model, compute), self.sizes.reply
        for count in (1, self.sizes.sequences):
            request = Request([1, 2, 3], 2 * passes)
            tickets = [engine.submit(request, Sampling(NEVER, seed=seed)) for seed in range(count)]
            seconds = best_seconds({"pass": engine.step}, passes, compute)["pass"]
            rates[f"batch of {count}"] = count / seconds
            engine.pause(tickets)
        return rates


def _attempt(check: Callable[[], Figures]) -> Figures:
    """One broken kernel should not hide what the others do."""
    try:
        return {"ok": True} | check()
    except Exception:
        return {"ok": False, "error": traceback.format_exc()}


def _machine(device: torch.device) -> Figures:
    import triton

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = {
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
    }
    return {"device": name, "kernels": dispatch.describe(device.type)} | versions


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m k3.cli.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), metavar="FILE")
    args = parser.parse_args(argv)
    if not find_spec("triton"):
        parser.error("triton is missing: pip install triton")
    if os.environ.get("K3_KERNELS"):
        parser.error("K3_KERNELS is set, so a kernel would be compared with itself; unset it")
    if not args.small and not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} finds no CUDA device; --small needs none")
    if not args.out.parent.is_dir() or args.out.is_dir():
        parser.error(f"--out: {args.out} must name a file, in a folder that exists")
    os.environ["TRITON_INTERPRET"] = str(int(args.small))

    checks, results = Checks(SMALL if args.small else FULL), []
    report = {"version": VERSION, "small": args.small} | _machine(checks.device)
    for name, check in checks:
        started = time.perf_counter()
        result = _attempt(check)
        print(f"{name}: {'ok' if result['ok'] else 'FAILED'}", flush=True)
        print(result.get("error", ""), end="", file=sys.stderr)
        results.append({"check": name, "seconds": time.perf_counter() - started} | result)
        # After each, since a fault on a GPU may end the process. JSON has no NaN, so it is text.
        plain = json.loads(json.dumps(report | {"checks": results}), parse_constant=str)
        args.out.write_text(json.dumps(plain, indent=2) + "\n", encoding="utf-8")
    failed = sum(not result["ok"] for result in results)
    print(f"{failed} of {len(results)} checks failed; the figures are in {args.out}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
