"""A language model that k3 asks and does not train: a rephraser, a judge, a writer of tasks."""

from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from k3.config.inputs import UNKEYED, Files
from k3.config.section import Section


class LanguageModelConfig(Section):
    model: str | None = Field(None, min_length=1)
    """Its name at `url`; without `url`, its name on the Hugging Face Hub, to run in process."""
    url: Annotated[str | None, UNKEYED] = Field(None, pattern=r"^https?://[^/]")
    """An OpenAI-compatible endpoint, such as `http://localhost:8000/v1`."""
    api_key_env: Annotated[str | None, UNKEYED] = Field(None, min_length=1)
    """The environment variable that holds the endpoint's key."""
    folder: Files | None = None
    """A K3 checkpoint or a model that `transformers` can load, in place of `model`."""
    temperature: NonNegativeFloat = 0.0
    """For a call that gives none."""
    max_tokens: PositiveInt = 1024
    """For a call that gives none."""
    retries: Annotated[NonNegativeInt, UNKEYED] = 6
    """Further tries after a time-out, a lost connection, a rate limit or a server's error."""
    backoff_seconds: Annotated[NonNegativeFloat, UNKEYED] = 1.0
    """Not used: the `openai` library sets the waits, by `Retry-After` or from 0.5 to 8 seconds."""
    timeout_seconds: Annotated[PositiveFloat, UNKEYED] = 300.0
    """For one try."""
    concurrency: Annotated[PositiveInt, UNKEYED] = 8
    """Requests that a process keeps in flight."""

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.model is None) == (self.folder is None):
            raise ValueError("give either model or folder")
        if self.url and self.folder:
            raise ValueError("url needs model, not folder")
        if self.api_key_env and not self.url:
            raise ValueError("api_key_env needs url")
        return self
