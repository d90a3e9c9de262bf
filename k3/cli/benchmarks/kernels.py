"""Training, KDA and rollouts, against `transformers`, `fla-core` and the device's peak."""

import ctypes
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from k3.cli.benchmarks.ratio import Ratio
from k3.cli.benchmarks.workloads import Work, best_seconds, kda_pass, new_model, training_step
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.model import KDAConfig
from k3.config.section import needs_extra
from k3.errors import UserError
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.kernels.kda import DecayGate, kda_with_state
from k3.model import Quantization
from k3.model.device import prepare
from k3.model.size import measure as size_of
from k3.model.size import peak_flops, product_rate

# The most memory that a piece of work adds, what C++ allocates included.

STATUS = Path("/proc/self/status")


def peak_bytes(work: Callable[[], object], device: str) -> int:
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if not STATUS.exists():
        raise UserError("measuring a CPU's peak memory needs Linux")
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would reuse pages that count as resident.
    STATUS.with_name("clear_refs").write_text("5")  # Resets the peak.
    before = _peak()
    work()
    return _peak() - before


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", STATUS.read_text())[0])


with needs_extra("transformers", "k3 bench kernels"):
    from k3.cli.benchmarks import baselines
    from k3.cli.benchmarks.baselines import Scale

LONG_ELEMENTS = 2**22
"""In the shorter sequence's queries, when two lengths are compared."""
ROLLOUTS = 64


def measure(compute: Compute) -> Iterator[Ratio]:
    # A site that trains with fla-core's KDA still wants to know how ours compares.
    if compute.device != "cpu" and compute.kernels != "torch":
        compute = compute.model_copy(update={"kernels": "triton"})
    prepare(compute)
    torch.manual_seed(0)
    for scale in baselines.scales():
        for part in (kda, length, training, rollouts):
            yield from part(scale, compute)
    if compute.device != "cpu":
        yield against_fla(compute)


def _faster(
    name: str, rates: Mapping[str, float], ours: str, baseline: str, target: float
) -> Ratio:
    detail = f"{rates[ours]:,.0f} against {rates[baseline]:,.0f} tokens a second"
    return Ratio(name, rates[ours] / rates[baseline], target, detail)


def _in_transformers(
    q: Tensor, k: Tensor, v: Tensor, z: Tensor, beta: Tensor, gate: DecayGate, cu: Tensor, _: None
) -> tuple[Tensor]:
    rows = (x.unflatten(0, (len(cu) - 1, -1)) for x in (q, k, v, gate.log_decay(z), beta))
    return (baselines.their_kda(*rows).flatten(0, 1),)


def _kda_rates(
    baseline: Callable[..., tuple[Tensor, ...]], c: KDAConfig, lengths: list[int], compute: Compute
) -> dict[str, float]:
    functions = {"ours": kda_with_state, "theirs": baseline}
    works = {name: kda_pass(f, c, lengths, compute) for name, f in functions.items()}
    rounds = 3 if compute.device == "cpu" else 20
    return {name: sum(lengths) / s for name, s in best_seconds(works, rounds, compute).items()}


def kda(scale: Scale, compute: Compute) -> Iterator[Ratio]:
    lengths = [scale.context] * scale.slow_sequences
    rates = _kda_rates(_in_transformers, scale.shape.kda, lengths, compute)
    yield _faster(f"{scale.name}: KDA against transformers", rates, "ours", "theirs", 25)


def against_fla(compute: Compute) -> Ratio:
    """At K3's own size. It needs a GPU, and has never run."""
    with needs_extra("gpu", "k3 bench kernels on a GPU"):
        from k3.kernels.kda import peer

    c = load_recipe("k3-2.8t").shape.kda
    rates = _kda_rates(peer.kda_with_state, c, [8192] * 2, compute)
    return _faster("K3: KDA against fla-core", rates, "ours", "theirs", 1.2)


def length(scale: Scale, compute: Compute) -> Iterator[Ratio]:
    """Both lengths are past the processor's caches, so that only the algorithm differs."""
    c = scale.shape.kda
    tokens = LONG_ELEMENTS // (c.heads * c.head_dim)
    works = {str(n): kda_pass(kda_with_state, c, [n * tokens], compute) for n in (1, 10)}
    seconds = best_seconds(works, 3, compute)
    memory = {name: peak_bytes(work, compute.device) / 1e6 for name, work in works.items()}
    for what, unit, figures in (("time", "s", seconds), ("memory", "MB", memory)):
        detail = f"{figures['10']:.4g} against {figures['1']:.4g} {unit} at {tokens:,} tokens"
        name = f"{scale.name}: KDA's {what} at 10 times the length"
        yield Ratio(name, figures["10"] / figures["1"], 11, detail, at_most=True)


def our_step(scale: Scale, tokens: Tensor, compute: Compute, *, qat: bool = False) -> Work:
    model = new_model(scale.shape, compute)
    model.quantize(Quantization(weights=qat, activations=qat))
    return training_step(model, tokens, compute)


def training(scale: Scale, compute: Compute) -> Iterator[Ratio]:
    device, shape = torch.device(compute.device), scale.shape
    sequences = scale.sequences * (1 if device.type == "cpu" else 16)
    tokens = torch.randint(1, shape.vocab_size, (sequences, scale.context + 1))
    inputs = tokens[:, 1:].contiguous().to(device)
    few = inputs[: scale.slow_sequences]
    batches = list(inputs.split(max(1, compute.micro_batch_tokens // scale.context)))
    peaks: list[float] = []
    works = {
        "ours": our_step(scale, tokens, compute),
        "qat": our_step(scale, tokens, compute, qat=True),
        "llama": baselines.training_step(baselines.llama(shape).to(device), batches),
        "kimi": baselines.training_step(baselines.kimi_linear(shape).to(device), [few]),
        "peak": lambda: peaks.append(product_rate(device, compute.precision)),
    }
    rates = {
        name: (few if name == "kimi" else inputs).numel() / seconds
        for name, seconds in best_seconds(works, scale.rounds, compute).items()
    }
    yield _faster(f"{scale.name}: a step against Kimi Linear", rates, "ours", "kimi", 8)
    yield _faster(f"{scale.name}: a step against Llama", rates, "ours", "llama", 0.8)
    yield _faster(f"{scale.name}: a step with QAT against one without", rates, "qat", "ours", 0.85)
    if scale.name == "50M":
        flops = rates["ours"] * size_of(shape).flops_per_token(scale.context)
        peak = max(peaks) if device.type == "cpu" else peak_flops(device, compute.precision)
        detail = f"{flops / 1e9:,.0f} of {peak / 1e9:,.0f} GFLOP/s"
        yield Ratio(f"{scale.name}: a step's share of the peak", flops / peak, 0.4, detail)


def rollouts(scale: Scale, compute: Compute) -> Iterator[Ratio]:
    """Eight samples of each of eight prompts, as RL asks for them, with long-tailed lengths."""
    rng, vocabulary = np.random.default_rng(0), scale.shape.vocab_size
    prompts = [rng.integers(1, vocabulary, n).tolist() for n in rng.integers(16, 64, 8)] * 8
    limits = rng.lognormal(3.3, 0.8, ROLLOUTS).clip(4, 192).astype(int).tolist()
    requests = [Request(prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)]
    engine = BuiltinEngine(new_model(scale.shape, compute), compute)
    theirs = baselines.kimi_linear(scale.shape).to(compute.device).eval()
    width = max(map(len, prompts))
    padded = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=compute.device)

    def ours() -> None:
        # As before each round of RL; it empties the prefix cache.
        engine.load_weights(engine.model.state_dict())
        engine.generate(requests, Sampling(stop=vocabulary))

    generate = partial(
        theirs.generate,
        padded,
        attention_mask=padded != 0,
        do_sample=True,
        top_k=0,
        max_new_tokens=max(limits),
    )
    seconds = best_seconds({"ours": ours, "generate": generate}, scale.rounds, compute)
    rates = {name: sum(limits) / value for name, value in seconds.items()}
    yield _faster(
        f"{scale.name}: {ROLLOUTS} rollouts against generate", rates, "ours", "generate", 10
    )
