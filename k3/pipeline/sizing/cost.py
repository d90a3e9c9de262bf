"""A stage's traffic and time on a site's devices. Nothing is taken to overlap."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from k3.config.compute import Compute
from k3.config.site import ON_RANKS, Hardware, Kind, Site, in_bytes
from k3.pipeline.sizing.memory import FP32
from k3.pipeline.sizing.workload import Shape, TokenSplit, Workload

# A stage's traffic and time. Nothing is taken to overlap, so a step is their sum.


@dataclass(frozen=True)
class Traffic:
    """Bytes that one device sends in an optimiser step, along each axis of the mesh."""

    data: int = 0
    expert: int = 0
    context: int = 0
    pipeline: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def traffic(shape: Shape, load: Workload, compute: Compute) -> Traffic:
    p, c = compute.parallel, shape.config
    if load.trains is None or p.ranks == 1:
        return Traffic()
    held = max(shape.holdings(p), key=lambda held: held.count.total)
    split, inner = TokenSplit.of(load, compute), 2 if compute.precision == "bf16" else FP32
    tokens, forwards = split.batches * split.tokens, 1 + p.recompute
    layers = [*held.layers, *[c.layers] * (load.mtp_passes if held.has_head else 0)]

    trained = {"all": held.count, "draft": shape.mtp}.get(load.trains)
    shared = 0.0
    if trained:
        shared = trained.dense * _others(p.data * p.context * p.expert)
        shared += trained.experts / p.expert * _others(p.data * p.context)
    # Gradients are summed once, or under ZeRO-2 after each micro-batch; then weights go round.
    data = FP32 * shared * ((split.batches if p.zero == 2 else 1) + 1)

    latent = c.moe.latent or c.width
    pairs = 2 * (forwards + 1) * tokens * c.moe.chosen * latent * inner
    # Under balanced loads, MoonEP borrows about one expert, and returns its gradient.
    borrowed = (forwards + 1) * split.batches * 3 * latent * c.moe.hidden * FP32
    expert = sum(i >= c.dense_layers for i in layers) * (pairs + borrowed) * _others(p.expert)

    mla_layers = sum(i == c.layers or c.uses_mla(i) for i in layers)
    keys = tokens * c.mla.heads * (c.mla.key_dim + c.mla.shared_key_dim + c.mla.value_dim) * inner
    states = split.batches * 2 * c.kda.heads * c.kda.head_dim**2 * FP32
    ring, gathered = (forwards + 2) * keys, (forwards + 1) * states
    context = (p.context - 1) * (mla_layers * ring + (len(layers) - mla_layers) * gathered)

    # The running sum at each of a rank's boundaries, and each block once; then their gradients.
    blocks = -(-c.layers // c.block_size) if c.block_size else 0
    pipeline = 2 * tokens * c.width * FP32 * (p.virtual_stages + blocks) * (p.pipeline > 1)
    return Traffic(int(data), int(expert), context, pipeline)


def seconds(
    shape: Shape, load: Workload, compute: Compute, hardware: Hardware, peak: float
) -> float:
    """`peak` is one device's rate in FLOP/s."""
    p, size = compute.parallel, shape.size
    forward = size.flops_per_token(load.longest) / 3
    samplers = min(p.ranks if load.trains else 1, max(1, load.sequences))
    sampling = load.sampled * forward / (samplers * peak * hardware.sampling_share)
    if load.trains is None:
        return sampling

    split, layer = TokenSplit.of(load, compute), forward / shape.config.layers
    head = 2 * shape.head.total
    passes = {"all": 3 + p.recompute, "adapters": 2 + p.recompute, "draft": 1}[load.trains]
    passes += load.teachers > 0
    # The busiest rank of the pipeline sets the pace, and the others fill it and drain it.
    busiest = max(
        passes * (len(held.layers) * (forward - head) / shape.config.layers + held.has_head * head)
        + 3 * held.has_head * load.mtp_passes * (layer + head)
        for held in shape.holdings(p)
    )
    slots = split.batches + (p.pipeline - 1) / p.virtual_stages
    computing = slots * split.tokens * busiest / (peak * hardware.training_share)
    return sampling + load.steps * (computing + _sending(shape, load, compute, hardware))


def _sending(shape: Shape, load: Workload, compute: Compute, hardware: Hardware) -> float:
    """Ranks lie in the order expert, context, data, pipeline, so the first axes stay in a node."""
    p, sent = compute.parallel, traffic(shape, load, compute)
    spans = (
        (sent.expert, p.expert),
        (sent.context, p.expert * p.context),
        (sent.data, p.expert * p.context * p.data),
        (sent.pipeline, p.ranks),
    )
    near, far = hardware.link_gb_per_second, hardware.network_gb_per_second
    return sum(size / 1e9 / (far if span > p.ranks // p.nodes else near) for size, span in spans)


def _others(ranks: int) -> float:
    """The share of a collective's data that belongs to the other ranks."""
    return (ranks - 1) / ranks


# The size and the speed of a site's device: what the site says, or else what this machine has.

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def gpus_here() -> int:
    import torch

    return torch.cuda.device_count()


def capacity(site: Site, kind: Kind) -> int | None:
    """In bytes; None if the GPU is elsewhere. On a CPU, a node's ranks share its memory."""
    compute = site.compute
    if site.hardware.memory:
        return in_bytes(site.hardware.memory)
    if compute.device == "cpu":
        host = in_bytes(site.flyte.container(kind).memory) if site.flyte else _host_memory()
        return host * compute.parallel.nodes // compute.parallel.ranks if kind in ON_RANKS else host
    if not _is_here(site):
        return None
    import torch

    return int(torch.cuda.get_device_properties(compute.device).total_memory)


def peak_rate(site: Site) -> float | None:
    """In FLOP/s; None if the GPU is elsewhere. On a CPU, a node's ranks share its cores."""
    compute = site.compute
    if site.hardware.tflops:
        return site.hardware.tflops * 1e12
    if not _is_here(site):
        return None
    from k3.model.device import prepare
    from k3.model.size import peak_flops

    rate = peak_flops(prepare(compute), compute.precision)
    shared = compute.device == "cpu" and not compute.threads
    return rate * compute.parallel.nodes / compute.parallel.ranks if shared else rate


def _is_here(site: Site) -> bool:
    device = site.compute.device
    return device == "cpu" or int(device.partition(":")[2] or 0) < gpus_here()


def _host_memory() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for file in CGROUP_LIMITS:
        # Without a limit, the file is missing or says `max`.
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
