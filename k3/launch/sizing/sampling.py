"""What sampling puts on a device. No mesh splits it: each device samples from whole models."""

from k3.config.compute import Compute
from k3.launch.sizing.activations import FP32
from k3.launch.sizing.shape import Shape
from k3.launch.sizing.workload import Workload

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
    return max(visitor, rounded + _cache(shape, load, compute, ranks))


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
