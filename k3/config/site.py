"""A site: where stages run and where artifacts live."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from k3.config.section import Section

Precision = Literal["fp32", "bf16"]


class Compute(Section):
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """The PyTorch device."""
    precision: Precision = "fp32"
    """`bf16` multiplies in bf16 and keeps fp32 master weights."""
    threads: PositiveInt | None = None
    """CPU threads; null takes PyTorch's choice."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass; a step accumulates as many as it needs."""
    max_sequences: PositiveInt = 256
    """Sequences that the engine decodes at once."""
    checkpoint_seconds: PositiveFloat = 30.0
    """Time between a training stage's checkpoints."""


class Site(Section):
    compute: Compute = Compute()
    """What a stage computes on."""
