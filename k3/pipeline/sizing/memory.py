"""The most that one device holds during a stage."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from k3.config.compute import Compute
from k3.config.model import ModelConfig
from k3.pipeline.sizing.workload import Count, Holding, Shape, TokenSplit, Workload

# The bytes that the backward pass needs of each token, counted along the model's code.

FP32 = 4


def layer_bytes(config: ModelConfig, index: int, inner: int) -> int:
    """`inner` is the size of a number between products. The index after the last is the MTP's."""
    is_mtp = index == config.layers
    attention = _mla(config) if is_mtp or config.uses_mla(index) else _kda(config)
    mlp = _moe(config) if index >= config.dense_layers else 3 * config.dense_hidden
    # Each of the two modules keeps a running sum, the AttnRes mix, and that mix normalised.
    streams = 2 * (2 if is_mtp or config.block_size is None else 3)
    # The MTP layer also keeps its two inputs, alone and side by side, and its output.
    streams += 5 * is_mtp
    return FP32 * streams * config.width + inner * (attention + mlp)


def _kda(config: ModelConfig) -> int:
    """q, k and v before and after the convolution; both gates; the output and its norm."""
    kda = config.kda
    return 10 * kda.heads * kda.head_dim + kda.head_dim + 2 * kda.heads


def _mla(config: ModelConfig) -> int:
    """Both latents and their norms; q and k; v, the output, its gate and their product."""
    mla = config.mla
    latents = 2 * (mla.q_rank or 0) + 2 * mla.kv_rank
    values = (4 if mla.output_gate else 2) * mla.value_dim
    return latents + mla.heads * (2 * (mla.key_dim + mla.shared_key_dim) + values + 1)


def _moe(config: ModelConfig) -> int:
    """Scores; each pair's input, gate, up, hidden and output; the sum; the shared experts."""
    moe, latent = config.moe, config.moe.latent or config.width
    pairs = moe.chosen * (2 * latent + 3 * moe.hidden)
    return moe.experts + pairs + 2 * (moe.latent or 0) + 3 * moe.shared * moe.hidden


# What sampling puts on a device. No mesh splits it: each device samples from whole models.

RESIDENT_TEACHERS = 0.25
"""Teachers that would take more than this share of a GPU are loaded one at a time."""


def resident(shape: Shape, load: Workload, compute: Compute, room: int) -> int:
    """The models that stay throughout a stage, the one that is sampled from among them."""
    teachers = load.teachers if _teachers_stay(shape, load, compute, room) else 0
    return FP32 * shape.whole.total * (load.copies + load.judges + teachers)


def engine(shape: Shape, load: Workload, compute: Compute, room: int, ranks: int) -> int:
    """What the engine holds while it is awake, or a teacher that takes its turn."""
    visitor = 0 if _teachers_stay(shape, load, compute, room) else FP32 * shape.whole.total
    if compute.engine.name == "vllm" and load.sampled:
        vllm = compute.engine.vllm
        return max(visitor, int(vllm.gpu_memory * room), _bf16(shape) // vllm.tensor_parallel)
    # Under QAT the built-in engine holds the experts a second time, rounded.
    rounded = FP32 * shape.whole.experts * load.qat
    held = (bf16_copy(shape.whole.total, compute) or rounded) + prefix_cache(load, compute, room)
    return max(visitor, held + _cache(shape, load, compute, ranks))


def bf16_copy(parameters: int, compute: Compute) -> int:
    """What the built-in engine samples from on a GPU. Under QAT, its experts are the rounded."""
    return 2 * parameters * (compute.device != "cpu" and compute.precision == "bf16")


def prefix_cache(load: Workload, compute: Compute, room: int) -> int:
    """A CPU's is too small to count."""
    fills = compute.device != "cpu" and load.sequences > 0
    return int(compute.engine.prefix_cache_bytes(room)) if fills else 0


def _bf16(shape: Shape) -> int:
    return 2 * shape.whole.total


def _teachers_stay(shape: Shape, load: Workload, compute: Compute, room: int) -> bool:
    size = FP32 * shape.whole.total * load.teachers
    return compute.device == "cpu" or size <= RESIDENT_TEACHERS * room


def _cache(shape: Shape, load: Workload, compute: Compute, ranks: int) -> int:
    """KDA's states and windows for each sequence, and MLA's latents for each token."""
    c = shape.config
    mla_layers = sum(map(c.uses_mla, range(c.layers)))
    sequences = min(-(-load.sequences // ranks), compute.max_sequences)
    tokens = min(sequences * load.longest, max(load.longest, compute.engine.cache_tokens))
    state = c.kda.heads * c.kda.head_dim * (c.kda.head_dim + 3 * (c.kda.conv_size - 1))
    latent = c.mla.kv_rank + c.mla.shared_key_dim
    return FP32 * (sequences * (c.layers - mla_layers) * state + tokens * mla_layers * latent)


MB = 10**6
RUNTIME = {"cpu": 610 * MB, "cuda": 3000 * MB}
"""A CPU's is Python with its libraries, as measured. A GPU's is a guess at CUDA's and NCCL's."""
LAUNCHER = 170 * MB
"""Flyte, MLflow and the other stages' libraries, in a process that also trains."""

# In elements. These mirror the head kernel, Muon and ZeRO, whose modules import torch.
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
            runtime=runtime(compute),
        )
        return
    for held in shape.holdings(compute.parallel):
        yield from _Rank(shape, load, compute, held).moments(room)


def least(shape: Shape, load: Workload, compute: Compute, room: int) -> int:
    """What a device would hold however many there were."""
    ranks = max(1, load.sequences) if load.trains else 1
    awake = engine(shape, load, compute, room, ranks) if load.copies else 0
    return resident(shape, load, compute, room) + awake + RUNTIME[_kind(compute)]


def runtime(compute: Compute) -> int:
    alone = compute.device == "cpu" and compute.parallel.ranks == 1
    return RUNTIME[_kind(compute)] + LAUNCHER * alone


def _kind(compute: Compute) -> str:
    return compute.device.partition(":")[0]


class _Rank:
    def __init__(self, shape: Shape, load: Workload, compute: Compute, held: Holding) -> None:
        self.shape, self.load, self.compute, self.held = shape, load, compute, held
        self.config, self.parallel = shape.config, compute.parallel
        self.split = TokenSplit.of(load, compute)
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
            runtime=runtime(self.compute),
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
