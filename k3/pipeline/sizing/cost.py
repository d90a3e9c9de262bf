"""A step's traffic and time on a site's devices."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from k3.config.compute import Compute
from k3.config.site import ON_RANKS, Hardware, Kind, Site, in_bytes
from k3.pipeline.sizing.memory import FP32, MXFP4
from k3.pipeline.sizing.workload import Holding, Shape, TokenSplit, Workload

OVERLAP = {"expert": 0.6, "ring": 0.45, "pipeline": 0.5, "zero 3": 0.1}
"""The most of each traffic that counts as hidden: no more than `k3 bench overlap` traces."""
CHUNKS, CHUNK_PAIRS = 4, 4096
"""These mirror expert parallelism, whose module imports torch."""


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


@dataclass(frozen=True)
class StepTime:
    """An optimiser step's seconds."""

    computing: float
    """With the pipeline's bubble."""
    exposed: float = 0.0
    """Waiting for traffic."""
    hidden: float = 0.0
    """Traffic while the device computes, which adds nothing to the step."""

    @property
    def total(self) -> float:
        return self.computing + self.exposed


def zero_traffic(held: float, trained: float, load: Workload, compute: Compute) -> float:
    """A device's bytes in a step. The counts of parameters leave out its own shard."""
    zero, batches = compute.parallel.zero, TokenSplit.of(load, compute).batches
    if zero < 3:
        # Gradients are summed once, or under ZeRO-2 after each micro-batch; then weights go round.
        return FP32 * trained * ((batches if zero == 2 else 1) + 1)
    # Recomputation uses the weights that were gathered for the backward pass.
    gathers = 1 + (load.trains != "draft") + (load.teachers > 0)
    return batches * (gathers * held * _wire(compute) + FP32 * trained)


def traffic(shape: Shape, load: Workload, compute: Compute) -> Traffic:
    p, c = compute.parallel, shape.config
    if load.trains is None or p.ranks == 1:
        return Traffic()
    held = _fullest(shape, compute)
    split, wire = TokenSplit.of(load, compute), _wire(compute)
    tokens, forwards = split.batches * split.tokens, _forwards(load, compute)
    sparse_layers, mla_layers, kda_layers = _layers(shape, load, held)

    dense, experts = (
        _others(p.data * p.context * p.expert),
        _others(p.data * p.context) / p.expert,
    )
    trained = {"all": held.count, "draft": shape.draft}.get(load.trains)
    is_packed = load.lora.quantize_base if load.lora else load.packed and load.trains == "draft"
    routed = MXFP4 if is_packed else FP32 if load.qat else wire
    data = zero_traffic(
        held.projections * dense + held.count.experts * experts * routed / wire,
        trained.dense * dense + trained.experts * experts if trained else 0,
        load,
        compute,
    )

    latent = c.moe.latent or c.width
    pairs = 2 * tokens * c.moe.chosen * latent
    # Under balanced loads, MoonEP borrows about one expert, and returns its gradient.
    borrowed = split.batches * 3 * latent * c.moe.hidden
    expert = sparse_layers * (forwards + 1) * (pairs + borrowed) * wire * _others(p.expert)

    states = (forwards + 1) * split.batches * 2 * c.kda.heads * c.kda.head_dim**2 * FP32
    context = _ring(shape, load, compute, mla_layers) + (p.context - 1) * kda_layers * states

    # The running sum at each of a rank's boundaries, and each block once; then their gradients.
    blocks = -(-c.layers // c.block_size) if c.block_size else 0
    pipeline = 2 * tokens * c.width * wire * (p.virtual_stages + blocks) * (p.pipeline > 1)
    return Traffic(int(data), int(expert), context, pipeline)


def step_seconds(
    shape: Shape, load: Workload, compute: Compute, hardware: Hardware, peak: float
) -> StepTime:
    """For a stage that trains. `peak` is one device's rate in FLOP/s.

    An exchange hides only behind the computation that the code puts beside it, and no second of
    computation hides two, since they share the device's link.
    """
    assert load.trains
    p, c, split = compute.parallel, shape.config, TokenSplit.of(load, compute)
    forward = shape.size.flops_per_token(load.longest) / 3
    head, layer = 2 * shape.head.total, forward / c.layers
    backward = {"all": 2, "adapters": 1, "draft": 0}[load.trains]
    forwards = _forwards(load, compute)
    passes = forwards + backward
    # The busiest rank of the pipeline sets the pace, and the others fill it and drain it.
    busiest = max(
        passes * (len(held.layers) * (forward - head) / c.layers + held.has_head * head)
        + 3 * held.has_head * load.mtp_passes * (layer + head)
        for held in shape.holdings(p)
    )
    bubble = 1 + (p.pipeline - 1) / p.virtual_stages / split.batches
    per_flop = bubble * split.batches * split.tokens / (peak * hardware.training_share)
    computing = per_flop * busiest

    # Expert and context come first among the ranks, then data, so those may stay in a node.
    sent, node = traffic(shape, load, compute), p.ranks // p.nodes
    near, far = 1e9 * hardware.link_gb_per_second, 1e9 * hardware.network_gb_per_second
    # An all-to-all reaches the neighbours directly. A ring is as slow as its slowest link.
    neighbours = max(1, node // p.context) if p.context_first else node
    abroad = max(0, p.expert - neighbours) / max(1, p.expert - 1)
    expert = bubble * sent.expert * (abroad / far + (1 - abroad) / near)
    leaves = node % p.context if p.context_first else p.expert * p.context > node
    along_context = bubble / (far if leaves else near)
    context = sent.context * along_context
    pipeline = bubble * sent.pipeline / (far if p.nodes > 1 else near)
    data = sent.data / (far if p.expert * p.context * p.data > node else near)

    sparse_layers, mla_layers, _ = _layers(shape, load, _fullest(shape, compute))
    # Two of the shared experts' three products stand beside the tokens' exchanges, and the routed
    # experts do if there are chunks enough.
    chunked = split.tokens * c.moe.chosen >= CHUNKS * CHUNK_PAIRS
    chunked &= c.moe.experts >= CHUNKS * p.expert
    beside = 3 * c.moe.chosen * (c.moe.latent or c.width) * chunked + 2 * c.moe.shared * c.width
    experts = per_flop * sparse_layers * 2 * beside * c.moe.hidden
    each = OVERLAP["expert"] * expert / (forwards + 1)
    hidden = forwards * min(each, experts) + min(each, backward * experts)

    attention = per_flop * mla_layers * passes * _key_size(shape) * load.longest
    ring = _ring(shape, load, compute, mla_layers) * along_context
    hidden += min(OVERLAP["ring"] * ring, attention)
    # Without interleaving, a pass needs its message the moment that it is sent.
    if p.virtual_stages > 1 and split.batches >= p.pipeline:
        hidden += min(OVERLAP["pipeline"] * pipeline, computing / passes)
    hidden += OVERLAP["zero 3"] * data * (p.zero == 3)
    hidden = min(hidden, computing)
    return StepTime(computing, expert + context + pipeline + data - hidden, hidden)


def _ring(shape: Shape, load: Workload, compute: Compute, mla_layers: int) -> int:
    """Keys and values go round in each pass, but the neighbour's are kept for the backward one."""
    split, hops = TokenSplit.of(load, compute), compute.parallel.context - 1
    blocks = (_forwards(load, compute) + 1) * hops + max(0, hops - 1)
    return mla_layers * blocks * split.batches * split.tokens * _key_size(shape) * _wire(compute)


def _key_size(shape: Shape) -> int:
    """Of a token's keys and values."""
    mla = shape.config.mla
    return mla.heads * (mla.key_dim + mla.shared_key_dim + mla.value_dim)


def _forwards(load: Workload, compute: Compute) -> int:
    """With recomputation, and a teacher's."""
    return 1 + compute.parallel.recompute * (load.trains != "draft") + (load.teachers > 0)


def _fullest(shape: Shape, compute: Compute) -> Holding:
    return max(shape.holdings(compute.parallel), key=lambda held: held.count.total)


def _layers(shape: Shape, load: Workload, held: Holding) -> tuple[int, int, int]:
    """How many with experts, with MLA and with KDA a token passes on a rank."""
    c, mtp = shape.config, load.mtp_passes * held.has_head
    mla = sum(map(c.uses_mla, held.layers))
    return sum(i >= c.dense_layers for i in held.layers) + mtp, mla + mtp, len(held.layers) - mla


def _wire(compute: Compute) -> int:
    """The bytes of an activation or a weight on its way."""
    return 2 if compute.precision == "bf16" else FP32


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
