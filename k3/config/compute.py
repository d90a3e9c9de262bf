"""What a stage computes on: device, parallelism and inference engine."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.model import ModelConfig
from k3.config.sandbox import SandboxConfig
from k3.config.section import Section

# How a site spreads training over devices.


class ParallelConfig(Section):
    """A training stage runs on `data × expert × context × pipeline` ranks, one for each device."""

    data: PositiveInt = 1
    """Copies of the model, which see different examples."""
    expert: PositiveInt = 1
    """Ranks that split the routed experts. They too see different examples."""
    context: PositiveInt = 1
    """Ranks that split each micro-batch along its tokens."""
    pipeline: PositiveInt = 1
    """Ranks that split the layers."""
    virtual_stages: PositiveInt = 1
    """Runs of layers that each pipeline rank holds."""
    zero: Literal[1, 2, 3] = 1
    """Ranks with the same layers split the optimiser's state (1), gradients (2) and weights (3)."""
    recompute: bool = False
    """Keep only each layer's input, and compute its activations again in the backward pass."""
    offload: bool = False
    """Keep what the backward pass needs in the host's memory."""
    nodes: PositiveInt = 1
    """Machines that the ranks are spread over, equally."""
    restarts: NonNegativeInt = 2
    """Times that a stage's ranks start again from the last checkpoint after one of them died."""
    timeout_seconds: PositiveFloat = 1800.0
    """How long a rank waits for the others."""

    @property
    def ranks(self) -> int:
        return self.data * self.expert * self.context * self.pipeline

    @property
    def context_first(self) -> bool:
        """Whether neighbours share a context. Experts this wide gain little from a node's link."""
        return self.expert >= 4 * self.ranks // self.nodes

    @property
    def stages(self) -> int:
        return self.pipeline * self.virtual_stages

    @property
    def fsdp(self) -> bool:
        return self.zero == 3 and self.ranks > 1

    @property
    def splits_weights(self) -> bool:
        return self.fsdp or self.expert * self.pipeline > 1

    @property
    def for_sampling(self) -> "ParallelConfig":
        """The same ranks for a model that only runs. Each has requests of its own, so each needs
        every layer: what a pipeline would have split, ZeRO-3 does."""
        return self.model_copy(
            update={
                "data": self.ranks // self.expert,
                "context": 1,
                "pipeline": 1,
                "virtual_stages": 1,
                "zero": 3 if self.pipeline > 1 else self.zero,
            }
        )

    def layers_of(self, stage: int, layers: int) -> range:
        """Stage `s` is on pipeline rank `s % pipeline`. The last, with the head, gets no spare."""
        size, spare = divmod(layers, self.stages)
        return range(stage * size + min(stage, spare), (stage + 1) * size + min(stage + 1, spare))

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.ranks % self.nodes:
            raise ValueError(f"{self.ranks} ranks cannot be spread equally over {self.nodes} nodes")
        if self.virtual_stages > 1 and self.pipeline == 1:
            raise ValueError("virtual_stages needs a pipeline of 2 or more")
        if self.zero == 3 and self.pipeline > 1:
            raise ValueError("zero: 3 does not go with a pipeline; use one of the two")
        return self

    def objection(self, layers: int, experts: int) -> str | None:
        """Why a model of this shape cannot be split so, if it cannot."""
        if experts % self.expert:
            return (
                f"compute.parallel.expert is {self.expert}, which does not divide {experts} experts"
            )
        if self.stages > layers:
            return (
                f"compute.parallel.pipeline × virtual_stages is {self.stages}, "
                f"and the model has only {layers} layers"
            )
        return None


# A site's settings for vLLM, and the shapes that vLLM runs. This imports no torch.

VERSION = "0.35.0"
"""The release whose source the adapter and these limits are tested against."""
MLA_SIZES = {"kv_rank": 512, "key_dim": 128, "shared_key_dim": 64, "value_dim": 128}
"""Its kernels for K3 are compiled for the official sizes alone."""
KDA_HEAD = 256


class VLLMConfig(Section):
    gpu_memory: float = Field(0.5, gt=0, le=1)
    """The share of each GPU that vLLM takes. In RL the trainer's weights need the rest."""
    tensor_parallel: PositiveInt = 1
    """GPUs that one engine spans. In a stage on ranks, each run of so many ranks shares one."""
    expert_parallel: bool = False
    """Those GPUs each hold whole experts, and not a slice of every expert."""
    context: PositiveInt = 40960
    """The most tokens in a prompt and its reply."""

    def objection(self, parallel: ParallelConfig) -> str | None:
        """Why these ranks cannot share engines, if they cannot."""
        gpus, neighbours = self.tensor_parallel, parallel.ranks // parallel.nodes
        uneven = parallel.ranks % gpus or (neighbours % gpus and gpus % neighbours)
        if parallel.ranks == 1 or not uneven:
            return None
        return (
            f"compute.engine.vllm.tensor_parallel is {gpus}; it must divide the {parallel.ranks} "
            f"ranks, and divide or be a multiple of the {neighbours} on a machine"
        )


def objections(model: ModelConfig, vllm: VLLMConfig) -> list[str]:
    """Why vLLM cannot run this shape: a sentence for each cause, which names the recipe's key."""
    found, mla, gpus = [], model.mla, vllm.tensor_parallel
    found += [f"{key} is set; vLLM runs only the official layers" for key in model.foreign_parts]
    if any(getattr(mla, key) != size for key, size in MLA_SIZES.items()):
        sizes = tuple(getattr(mla, key) for key in MLA_SIZES)
        found.append(
            f"model.mla's ({', '.join(MLA_SIZES)}) are {sizes}; "
            f"vLLM takes only {tuple(MLA_SIZES.values())}"
        )
    if model.kda.head_dim > KDA_HEAD:
        found.append(f"model.kda.head_dim is {model.kda.head_dim}; vLLM takes at most {KDA_HEAD}")
    if not model.moe.shared and model.dense_layers < model.layers:
        found.append("model.moe.shared is 0; vLLM always builds shared experts")
    split = {
        "mla.heads": mla.heads,
        "kda.heads": model.kda.heads,
        "dense_hidden": model.dense_hidden,
    }
    found += [
        f"model.{key} is {size}; vLLM cannot split that over {gpus} GPUs"
        for key, size in split.items()
        if size % gpus
    ]
    return found


# How a site samples from a model.


class SizeClass(Section):
    prompt_tokens: PositiveInt
    """The longest prompt of this class."""
    share: float = Field(gt=0, le=1)
    """Its part of a replica's `max_sequences` and of its `cache_tokens`."""
    queue: NonNegativeInt = 1024
    """Requests that may wait for each replica; more get a 429."""


class ServeConfig(Section):
    classes: tuple[SizeClass, ...] = Field(
        (
            SizeClass(prompt_tokens=1024, share=0.5),
            SizeClass(prompt_tokens=8192, share=0.25, queue=256),
            SizeClass(prompt_tokens=32768, share=0.25, queue=64),
        ),
        min_length=1,
    )
    """Each size of request has its own budget. The last one's `prompt_tokens` is the limit."""
    max_tokens: PositiveInt = 4096
    """The longest reply, and the default."""
    body_mb: PositiveInt = 16
    """The largest request, pictures included."""
    image_tokens: PositiveInt = 1024
    """A larger image is scaled down to so many tokens of 28 x 28 pixels, over all its frames."""
    prefill_tokens: PositiveInt | None = None
    """Tokens of prompts that one pass reads; null is 256 on a CPU, and 64 for each SM of a GPU."""
    long_prefill_tokens: PositiveInt | None = None
    """Those beyond the first class, while a shorter request runs; null is 16, or 4 for each SM."""
    draft_tokens: NonNegativeInt = 7
    """The most tokens that the draft guesses for a pass."""
    draft_sequences: PositiveInt = 4
    """With more sequences than this, the built-in engine pauses speculation."""
    int8: bool = False
    """On a CPU, a Llama-family model multiplies in 8-bit integers: faster, and not exact."""

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        if any(a.prompt_tokens >= b.prompt_tokens for a, b in pairwise(self.classes)):
            raise ValueError("the classes' prompt_tokens must rise")
        if sum(size.share for size in self.classes) > 1 + 1e-9:
            raise ValueError("the classes' shares add up to more than 1")
        return self


class EngineConfig(Section):
    name: Literal["builtin", "vllm"] = "builtin"
    """`vllm` needs vLLM installed, and for K3 a GPU."""
    cache_tokens: PositiveInt = 2**20
    """Tokens that running requests may claim together: their prompts and `max_tokens`."""
    kv_cache_mb: PositiveFloat | None = None
    """Also limits them, for a published model; null is 2 GiB on a CPU and a quarter of a GPU."""
    prefix_cache_mb: NonNegativeFloat | None = None
    """The built-in engine's prefix cache; null is 256 on a CPU and an eighth of a GPU, 0 is off."""
    host_pool_mb: NonNegativeFloat = 256
    """Host memory for what that cache evicts."""
    block_tokens: PositiveInt = 512
    """Tokens in one of its blocks."""
    cuda_graphs: bool = True
    """On a GPU, the built-in engine replays K3's decoding pass as a CUDA graph."""
    compiled: bool = True
    """On a CPU, it runs a pass of K3 or of a Llama-family model as one call of C++."""
    vllm: VLLMConfig = VLLMConfig()
    """Read only when `name` is `vllm`."""
    serve: ServeConfig = ServeConfig()
    """Limits and pacing of `k3 serve`."""

    def prefix_cache_bytes(self, gpu_memory: int | None) -> float:
        if self.prefix_cache_mb is not None:
            return self.prefix_cache_mb * 2**20
        return 2**28 if gpu_memory is None else gpu_memory // 8


Precision = Literal["fp32", "bf16"]
Kernels = Literal["auto", "torch", "triton", "fla"]


class RayConfig(Section):
    address: str | None = Field(None, min_length=1)
    """A Ray cluster to join; null starts one on this machine, on loopback, while it is needed."""
    data_workers: PositiveInt | None = None
    """Workers of the data pipeline; null takes one for each core, or no Ray for up to 32 MiB."""
    rollout_workers: PositiveInt | None = None
    """Actors that play RL's environments; null plays them in the trainer's process."""
    samplers: PositiveInt | None = None
    """Actors that sample for RL and distillation on devices of their own; null samples on the
    trainer's."""


class Compute(Section):
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """The PyTorch device."""
    precision: Precision = "fp32"
    """`bf16` multiplies in bf16 and keeps fp32 master weights."""
    kernels: Kernels = "auto"
    """`auto` is C++ on a CPU; on a GPU it is Triton, with `fla-core`'s KDA if that is installed."""
    threads: PositiveInt | None = None
    """CPU threads; null takes PyTorch's choice."""
    micro_batch_tokens: PositiveInt = 8192
    """Most tokens in one forward pass; a step accumulates as many as it needs."""
    max_sequences: PositiveInt = 256
    """Sequences that the engine decodes at once."""
    env_threads: PositiveInt | None = None
    """Calls of RL's environments that a process runs at once; null is one a core, or 4 an actor."""
    checkpoint_seconds: PositiveFloat | None = None
    """Time between a training stage's checkpoints; null takes 30 to 900, by the model's size."""
    parallel: ParallelConfig = ParallelConfig()
    """How training is spread over devices."""
    engine: EngineConfig = EngineConfig()
    """What samples for rollouts, evaluation and serving."""
    sandbox: SandboxConfig = SandboxConfig()
    """What runs a model's programs."""
    ray: RayConfig = RayConfig()
    """Where the data pipeline and the actors run."""

    @property
    def sampler_devices(self) -> int:
        """Those of each of `ray.samplers`."""
        return self.engine.vllm.tensor_parallel if self.engine.name == "vllm" else 1

    @model_validator(mode="after")
    def _ranks_reach_the_samplers(self) -> Self:
        if self.ray.samplers and self.parallel.nodes > 1 and not self.ray.address:
            raise ValueError("ranks on several nodes need a ray.address to reach ray.samplers")
        return self

    @property
    def alone(self) -> Self:
        """The same, for one process on one device."""
        return self.model_copy(update={"parallel": ParallelConfig()})

    @property
    def samples_from_a_copy(self) -> bool:
        """Whether a trainer keeps a second shard of the model, on the mesh `for_sampling`."""
        return self.parallel.pipeline > 1
