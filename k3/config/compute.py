"""What a stage computes on."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from k3.config.engine import EngineConfig
from k3.config.parallel import ParallelConfig
from k3.config.sandbox import SandboxConfig
from k3.config.section import Section

Precision = Literal["fp32", "bf16"]
Kernels = Literal["auto", "torch", "triton", "fla"]


class RayConfig(Section):
    address: str | None = Field(None, min_length=1)
    """A Ray cluster to join; null starts one on this machine, on loopback, while it is needed."""
    data_workers: PositiveInt | None = None
    """Workers of the data pipeline; null takes one for each core, or no Ray for up to 32 MiB."""
    rollout_workers: PositiveInt | None = None
    """Actors that play RL's environments; null plays them in the trainer's process."""


class Compute(Section):
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """The PyTorch device."""
    precision: Precision = "fp32"
    """`bf16` multiplies in bf16 and keeps fp32 master weights."""
    kernels: Kernels = "auto"
    """`auto` is C++ on a CPU and Triton on a GPU; `fla` swaps in `fla-core`'s KDA on a GPU."""
    threads: PositiveInt | None = None
    """CPU threads; null takes PyTorch's choice."""
    micro_batch_tokens: PositiveInt = 8192
    """Tokens in one forward pass; a step accumulates as many as it needs."""
    max_sequences: PositiveInt = 256
    """Sequences that the engine decodes at once."""
    checkpoint_seconds: PositiveFloat = 30.0
    """Time between a training stage's checkpoints."""
    parallel: ParallelConfig = ParallelConfig()
    """How training is spread over devices."""
    engine: EngineConfig = EngineConfig()
    """What samples for rollouts, evaluation and serving."""
    sandbox: SandboxConfig = SandboxConfig()
    """What runs a model's programs."""
    ray: RayConfig = RayConfig()
    """Where the data pipeline and the actors run."""

    @property
    def samples_from_a_copy(self) -> bool:
        """An engine needs the whole model, and vLLM one that a rank can save without the others."""
        p = self.parallel
        return p.expert * p.pipeline > 1 or (p.ranks > 1 and self.engine.name == "vllm")
