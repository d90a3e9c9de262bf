"""How a site samples from a model."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from k3.config.section import Section
from k3.config.vllm import VLLMConfig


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
    prefill_tokens: PositiveInt = 256
    """Tokens of prompts that one pass reads."""
    long_prefill_tokens: PositiveInt = 16
    """Of those, the tokens of prompts beyond the first class, while a shorter request runs."""
    draft_tokens: NonNegativeInt = 7
    """The most tokens that the draft guesses for a pass."""
    draft_sequences: PositiveInt = 4
    """With more sequences than this, the built-in engine lets the draft rest."""

    @model_validator(mode="after")
    def _classes_fit(self) -> Self:
        if any(a.prompt_tokens >= b.prompt_tokens for a, b in pairwise(self.classes)):
            raise ValueError("the classes' prompt_tokens must rise")
        if sum(size.share for size in self.classes) > 1 + 1e-9:
            raise ValueError("the classes' shares add up to more than 1")
        return self


class EngineConfig(Section):
    name: Literal["builtin", "vllm"] = "builtin"
    """`vllm` needs a GPU, and vLLM installed."""
    cache_tokens: PositiveInt = 2**20
    """Tokens that running requests may claim together: their prompts and `max_tokens`."""
    prefix_cache_mb: NonNegativeFloat = 256
    """The built-in engine's prefix cache, on the device; 0 turns it off."""
    host_pool_mb: NonNegativeFloat = 256
    """Host memory for what that cache evicts."""
    block_tokens: PositiveInt = 512
    """Tokens in one of its blocks."""
    vllm: VLLMConfig = VLLMConfig()
    """Read only when `name` is `vllm`."""
    serve: ServeConfig = ServeConfig()
    """Limits and pacing of `k3 serve`."""
