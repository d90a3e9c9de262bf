"""The most that one device holds during a stage."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from k3.config.compute import Compute
from k3.launch.sizing.activations import FP32, layer_bytes
from k3.launch.sizing.sampling import engine, resident
from k3.launch.sizing.shape import Count, Holding, Shape
from k3.launch.sizing.split import Split
from k3.launch.sizing.workload import Workload

MB = 10**6
RUNTIME = {"cpu": 610 * MB, "cuda": 3000 * MB}
"""A CPU's is Python with its libraries, as measured. A GPU's is a guess at CUDA's and NCCL's."""
LAUNCHER = 170 * MB
"""Flyte, MLflow and the other stages' libraries, in a process that also trains."""

# In elements. These mirror kernels/head, k3.optim.muon and k3.parallel.zero, which import torch.
HEAD_CHUNK = {"cpu": 2**19, "cuda": 2**28}
MUON_STACK = 2**26
ZERO_BUCKET = 2**25

BORROWED = 2
"""Experts of each layer that MoonEP lends a rank, once the routers are balanced."""


@dataclass(frozen=True)
class Memory:
    """In bytes, at the moment of the peak."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    workspace: int = 0
    """What one operation needs for a moment."""
    sampling: int = 0
    """The engine, and the models that only sample or score."""
    runtime: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def memory(shape: Shape, load: Workload, compute: Compute, room: int) -> Memory:
    """`room` is the device's size, of which vLLM takes a share."""
    return max(moments(shape, load, compute, room), key=lambda moment: moment.total)


def moments(shape: Shape, load: Workload, compute: Compute, room: int) -> Iterator[Memory]:
    """Each one at which some device may be at its fullest."""
    if load.trains is None:
        yield Memory(
            weights=resident(shape, load, compute, room),
            sampling=engine(shape, load, compute, room, 1),
            runtime=_runtime(compute),
        )
        return
    for held in shape.holdings(compute.parallel):
        yield from _Rank(shape, load, compute, held).moments(room)


def least(shape: Shape, load: Workload, compute: Compute, room: int) -> int:
    """What a device would hold however many there were."""
    ranks = max(1, load.sequences) if load.trains else 1
    awake = engine(shape, load, compute, room, ranks) if load.copies else 0
    return resident(shape, load, compute, room) + awake + RUNTIME[_kind(compute)]


def _runtime(compute: Compute) -> int:
    alone = compute.device == "cpu" and compute.parallel.ranks == 1
    return RUNTIME[_kind(compute)] + LAUNCHER * alone


def _kind(compute: Compute) -> str:
    return compute.device.partition(":")[0]


class _Rank:
    def __init__(self, shape: Shape, load: Workload, compute: Compute, held: Holding) -> None:
        self.shape, self.load, self.compute, self.held = shape, load, compute, held
        self.config, self.parallel = shape.config, compute.parallel
        self.split = Split.of(load, compute)
        self.kind = _kind(compute)
        self.inner = 2 if compute.precision == "bf16" and self.kind == "cuda" else FP32
        self.own = self._share(held.count)
        self.trained = self._trained()

    def moments(self, room: int) -> Iterator[Memory]:
        """The optimiser's step, the start of the backward pass, and sampling."""
        shape, load, p, trained = self.shape, self.load, self.parallel, self.trained
        # A rank that trains the whole model samples from that one.
        is_whole = load.copies > 0 and not self.compute.samples_from_a_copy
        models = resident(shape, load, self.compute, room) - is_whole * FP32 * shape.whole.total
        always = Memory(
            weights=FP32 * self.own.total,
            optimizer=self._shard(trained.matrices + 2 * trained.tables, trained.experts),
            sampling=models,
            runtime=_runtime(self.compute),
        )
        between, at_step = self._gradients()
        yield replace(always, gradients=at_step, workspace=self._muon())
        activations, backward = self._activations()
        yield replace(always, gradients=between, activations=activations, workspace=backward)
        if load.copies:
            awake = engine(shape, load, self.compute, room, p.ranks)
            yield replace(always, sampling=models + awake)

    def _share(self, count: Count) -> Count:
        return Count(count.matrices, count.experts // self.parallel.expert, count.tables)

    def _shard(self, dense: int, experts: int) -> int:
        """ZeRO's share, in bytes, of one number for each of these parameters."""
        p = self.parallel
        return FP32 * (dense // p.expert + experts) // (p.data * p.context)

    def _trained(self) -> Count:
        """Adapters are too small to count."""
        if self.load.trains == "draft":
            return self._share(self.shape.mtp) if self.held.has_head else Count()
        return self.own if self.load.trains == "all" else Count()

    def _gradients(self) -> tuple[int, int]:
        """Between micro-batches, and at the step. The first frees activations as it makes them."""
        p, trained = self.parallel, self.trained
        shared = Count(
            trained.dense * (p.ranks > p.pipeline), trained.experts * (p.data * p.context > 1)
        )
        shard = self._shard(shared.dense, shared.experts)
        kept = (
            FP32 * (trained.total - shared.total) + shard if p.zero == 2 else FP32 * trained.total
        )
        # ZeRO reduces through a bucket, and then lays its shard out in one piece.
        at_step = kept + shard + FP32 * min(ZERO_BUCKET, shared.total)
        return kept * (self.split.batches > 1), at_step

    def _activations(self) -> tuple[int, int]:
        """What the forward passes leave behind, and what the backward pass adds for a moment."""
        c, p, load, held = self.config, self.parallel, self.load, self.held
        stream = FP32 * self.split.tokens * c.width
        blocks = -(-c.layers // c.block_size) if c.block_size else 0
        sizes = [self._layer(index) for index in held.layers if load.trains != "draft"]
        largest = max(sizes, default=0)

        kept = len(sizes) * stream if p.recompute else sum(sizes)
        if p.offload and self.kind != "cpu":
            kept = 0
        if p.pipeline > 1:
            virtual, later = p.virtual_stages, p.pipeline - 1 - held.position
            ahead = later if virtual == 1 else 2 * later + (virtual - 1) * p.pipeline
            waiting = min(self.split.batches * virtual, ahead + 1)
            kept = (kept + blocks * stream) * waiting // virtual
        workspace = largest // 2 + (blocks + 1) * stream
        again = largest if p.recompute or p.offload else 0
        if not held.has_head:
            return kept + again, workspace

        # Each loss keeps its gradient of the head's input, and of the head itself.
        head = FP32 * c.vocab_size * c.width * (load.trains == "all")
        ending = (1 + load.mtp_passes) * (stream + head) + 2 * stream
        ending += load.mtp_passes * self._layer(c.layers)
        rows = min(self.split.tokens, max(256, HEAD_CHUNK[self.kind] // c.vocab_size))
        logits = head + 3 * FP32 * rows * c.vocab_size
        return kept + max(again, ending), max(workspace, logits)

    def _layer(self, index: int) -> int:
        """With its borrowed experts, and its weights as bf16 or QAT rounds them."""
        shape, c = self.shape, self.config
        count = self._share(shape.layers[index] if index < c.layers else shape.mtp)
        own = c.moe.experts // self.parallel.expert
        borrowed = count.experts // own * min(own, BORROWED) if self.parallel.expert > 1 else 0
        experts = count.experts + borrowed
        copies = (
            2 * (count.matrices + experts) if self.inner == 2 else FP32 * experts * self.load.qat
        )
        return self.split.tokens * layer_bytes(c, index, self.inner) + FP32 * borrowed + copies

    def _muon(self) -> int:
        """Newton-Schulz holds its stack of matrices three times."""
        trained = self.trained
        return 3 * min(FP32 * MUON_STACK, self._shard(trained.matrices, trained.experts) // 2)
