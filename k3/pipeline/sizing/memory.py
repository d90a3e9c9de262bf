"""The most that one device holds during a stage, for any kind of model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from k3.config.compute import Compute, ParallelConfig
from k3.config.site import Hardware
from k3.pipeline.sizing.workload import Workload

if TYPE_CHECKING:
    from k3.pipeline.sizing.cost import StepTime, Traffic

FP32, BF16, MXFP4 = 4, 2, 17 / 32
"""The bytes of a number."""
MB = 10**6
RUNTIME = {"cpu": 610 * MB, "cuda": 3000 * MB}
"""A CPU's is Python with its libraries, as measured. A GPU's is a guess at CUDA's and NCCL's."""
LAUNCHER = 170 * MB
"""Flyte, MLflow and the other stages' libraries, in a process that also trains."""

# In elements. These mirror the head kernel, Muon and ZeRO, whose modules import torch.
HEAD_CHUNK = {"cpu": 2**19, "cuda": 2**28}
MUON_STACK = 2**26
ZERO_BUCKET = 2**25

RESIDENT_TEACHERS, RESIDENT_ON_A_CPU = 0.25, 2**31
"""Teachers all stay if their shards take this share of a GPU, or their whole so many bytes."""

FORWARD_GATHERS, BACKWARD_GATHERS, REDUCED_GRADIENTS = 3, 2, 3
"""Layers that FSDP2 holds whole. Forward: one, the buffer that it came in, and the next one's.
Backward: one and the next; its gradients, their buffer, and that of the layer before."""


@dataclass(frozen=True)
class Memory:
    """In bytes, at the moment of the peak."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    workspace: int = 0
    """What one operation needs for a moment, with the layers that ZeRO-3 has gathered."""
    sampling: int = 0
    """The engine, and the models that only sample or score."""
    runtime: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Weights:
    """A model's bytes on the fullest rank."""

    kept: int
    layer: int = 0
    """The largest that ZeRO-3 gathers."""
    fetched: int = 0
    """From other ranks, in each forward pass."""
    cast: int = 0
    """The built-in engine's copies of what is not gathered: in bf16, or as QAT rounds them."""


class Sizing(Protocol):
    """What the planner knows of an architecture."""

    parameters: dict[str, int]
    largest_tensor: int
    """In bytes. New weights reach vLLM a tensor at a time."""

    def flops_per_token(self, context: int) -> float:
        """Forward and backward."""

    def objection(self, parallel: ParallelConfig) -> str | None: ...

    def meshes(self, ranks: int, *, exactly: bool) -> Iterator[dict[str, int]]:
        """Of so many ranks; unless `exactly`, also of somewhat fewer."""

    def weights(self, load: Workload, compute: Compute, *, frozen: bool) -> Weights:
        """On a mesh without a pipeline: the model in training, or one that only runs."""

    def resting(self, load: Workload, compute: Compute) -> Memory:
        """The fullest rank's weights and optimiser, between two steps."""

    def training(self, load: Workload, compute: Compute) -> Iterator[Memory]:
        """The optimiser's step and the backward pass, on each rank that may be the fullest."""

    def cache_bytes(self, sequences: int, tokens: int) -> int:
        """The KV cache in fp32, with any recurrent states."""

    def pass_bytes(self, compute: Compute) -> int:
        """What a token takes while a pass without gradients works on it."""

    def vllm_bytes(self, load: Workload) -> int:
        """The weights, over all of an engine's devices."""

    def vllm_cache(self, tokens: int, devices: int) -> int:
        """Of one sequence, on each of them."""

    def traffic(self, load: Workload, compute: Compute) -> "Traffic": ...

    def step(
        self, load: Workload, compute: Compute, hardware: Hardware, peak: float
    ) -> "StepTime": ...


def memory(model: Sizing, load: Workload, compute: Compute, room: int) -> Memory:
    """`room` is the device's size, of which the engine takes shares."""
    moments = (*learning(model, load, compute, room), *sampling(model, load, compute, room))
    return max(moments, key=lambda moment: moment.total)


def learning(model: Sizing, load: Workload, compute: Compute, room: int) -> Iterator[Memory]:
    if load.trains:
        beside = _beside(model, load, compute, room)
        for moment in model.training(load, compute):
            yield replace(moment, sampling=beside, runtime=runtime(compute))


def sampling(model: Sizing, load: Workload, compute: Compute, room: int) -> Iterator[Memory]:
    """While the engine works, while a teacher scores, and on a sampler's own devices."""
    if load.packs and not load.sampled:  # The proof of `quantize` is exact.
        compute = compute.model_copy(update={"precision": "fp32"})
    mesh = for_sampling(compute)
    frozen = model.weights(load, mesh, frozen=True)
    if load.trains:
        beside = _beside(model, load, compute, room)
        rest = replace(model.resting(load, compute), sampling=beside, runtime=runtime(compute))
    else:
        kept = frozen.kept * (load.copies + load.judges)
        if load.packs:
            packed = model.weights(replace(load, packed=True, qat=True), mesh, frozen=True)
            kept += packed.kept
            # `quantize` opens no engine, and `evaluate` one for each of the two in turn.
            frozen = replace(frozen, cast=max(frozen.cast, packed.cast) * (load.sampled > 0))
        rest = Memory(weights=kept, runtime=runtime(compute))

    def working(weights: Weights, tokens: int, held: int) -> Memory:
        tokens = min(tokens, compute.micro_batch_tokens)
        workspace = FORWARD_GATHERS * weights.layer + tokens * model.pass_bytes(compute)
        return replace(rest, workspace=workspace, sampling=rest.sampling + held + weights.cast)

    ranks, samplers = mesh.parallel.ranks, separate_samplers(load, compute)
    read = -(-load.sequences // ranks) * load.longest
    visitors = load.replays or (load.teachers and not _teachers_stay(model, load, compute, room))
    scores = compute.samples_from_a_copy and load.separable and not _keeps_replica(load, compute)
    if visitors or scores or load.teachers:
        yield working(frozen, max(read, load.longest), frozen.kept * (bool(visitors) + scores))
    if samplers:
        alone = compute.alone
        share = replace(load, trains=None, judges=0, sequences=-(-load.sequences // samplers))
        whole = replace(share, separable=False, teachers=0, replays=False)
        for moment in sampling(model, whole, alone, room):
            yield replace(moment, weights=0) if uses_vllm(load, compute) else moment
    if not load.copies:
        return
    if uses_vllm(load, compute) and not samplers:
        share_of_device = int(compute.engine.vllm.gpu_memory * room)
        taken = max(share_of_device, vllm_least(model, load, compute))
        yield replace(rest, workspace=model.largest_tensor, sampling=rest.sampling + taken)
        return
    own = load.trains and not compute.samples_from_a_copy
    weights = model.weights(load, mesh, frozen=False) if own else frozen
    yield working(weights, read, _cache(model, load, compute, room) + frozen.kept * scores)


def for_sampling(compute: Compute) -> Compute:
    return compute.model_copy(update={"parallel": compute.parallel.for_sampling})


def uses_vllm(load: Workload, compute: Compute) -> bool:
    return compute.engine.name == "vllm" and load.sampled > 0


def separate_samplers(load: Workload, compute: Compute) -> int:
    return (compute.ray.samplers or 0) * load.separable


def vllm_least(model: Sizing, load: Workload, compute: Compute) -> int:
    """On each of an engine's devices: its weights, one pass, and the cache of one sequence."""
    vllm = compute.engine.vllm
    split = model.vllm_bytes(load) + compute.micro_batch_tokens * model.pass_bytes(compute)
    return split // vllm.tensor_parallel + model.vllm_cache(vllm.context, vllm.tensor_parallel)


def concurrent(load: Workload, compute: Compute) -> int:
    """The sequences that a rank's built-in engine decodes at once."""
    admitted = max(1, compute.engine.cache_tokens // load.longest)
    return min(-(-load.sequences // compute.parallel.ranks), compute.max_sequences, admitted)


def runtime(compute: Compute) -> int:
    alone = compute.device == "cpu" and compute.parallel.ranks == 1
    return RUNTIME[device_type(compute)] + LAUNCHER * alone


def device_type(compute: Compute) -> str:
    return compute.device.partition(":")[0]


def activation_size(compute: Compute) -> int:
    """The bytes of a number between two products."""
    return BF16 if compute.precision == "bf16" and compute.device != "cpu" else FP32


def head_workspace(vocab_size: int, tokens: int, compute: Compute) -> int:
    """A chunk of logits, their softmax and their gradient."""
    rows = min(tokens, max(256, HEAD_CHUNK[device_type(compute)] // vocab_size))
    return 3 * FP32 * rows * vocab_size


def muon_workspace(own: int, parallel: ParallelConfig) -> int:
    """Newton-Schulz holds its stack of matrices three times. `own` is in bytes."""
    stack = FP32 * MUON_STACK // (parallel.ranks if parallel.fsdp else 1)
    return 3 * min(stack, own // 2)


def _teachers_stay(model: Sizing, load: Workload, compute: Compute, room: int) -> bool:
    if compute.device == "cpu":
        return load.teachers * FP32 * model.parameters["total"] <= RESIDENT_ON_A_CPU
    return load.teachers * model.resting(load, compute).weights <= RESIDENT_TEACHERS * room


def _keeps_replica(load: Workload, compute: Compute) -> bool:
    """A pipeline's, for the built-in engine. Beside vLLM or samplers, RL makes one to score."""
    elsewhere = uses_vllm(load, compute) or separate_samplers(load, compute)
    return compute.samples_from_a_copy and load.copies > 0 and not elsewhere


def _beside(model: Sizing, load: Workload, compute: Compute, room: int) -> int:
    """The frozen shards that stay while a stage trains."""
    copies = load.judges + _keeps_replica(load, compute)
    if load.teachers and _teachers_stay(model, load, compute, room):
        copies += load.teachers
    return copies and copies * model.weights(load, for_sampling(compute), frozen=True).kept


def _cache(model: Sizing, load: Workload, compute: Compute, room: int) -> int:
    """A CPU's prefix cache is too small to count."""
    sequences, on_gpu = concurrent(load, compute), compute.device != "cpu"
    prefixes = compute.engine.prefix_cache_bytes(room) if on_gpu and sequences else 0
    return model.cache_bytes(sequences, sequences * load.longest) + int(prefixes)
