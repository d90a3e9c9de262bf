"""What a language model is asked, and how that can fail."""

from collections.abc import Sequence
from typing import Any, Protocol

from k3.records.failure import InfrastructureError
from k3.records.message import Message, Tool

Request = dict[str, Any]
"""The body of an OpenAI chat completion."""


class LanguageModel(Protocol):
    """May be called from several threads."""

    def __call__(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        temperature: float | None = None,
        seed: int | None = None,
        max_tokens: int | None = None,
    ) -> Message: ...


class LanguageModelError(InfrastructureError):
    """No answer came, in spite of every retry. It says nothing about the question."""


class RequestRefused(LanguageModelError):
    """The model will never answer this request (it is too long, say), but may answer others."""
