"""Opens the model that a recipe names."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from k3.chat.openai import message_to_openai, tool_to_openai
from k3.config.language import LanguageModelConfig
from k3.language.endpoint import Endpoint
from k3.language.in_process import InProcess
from k3.language.memo import Memo
from k3.language.request import LanguageModel, Request
from k3.records.message import Message, Tool


def open_language_model(
    config: LanguageModelConfig, memo: str | Path | None = None
) -> LanguageModel:
    """With `memo`, a folder or an fsspec URL, a request that was answered once is not sent again.

    The function can be pickled, and loads or contacts nothing before its first call.
    """
    return partial(_ask, config, Endpoint(config) if config.url else InProcess(config), memo)


def _ask(
    config: LanguageModelConfig,
    model: Endpoint | InProcess,
    memo: str | Path | None,
    messages: Sequence[Message],
    *,
    tools: Sequence[Tool] = (),
    temperature: float | None = None,
    seed: int | None = None,
    max_tokens: int | None = None,
) -> Message:
    request: Request = {
        "model": model.name,
        "messages": [message_to_openai(message) for message in messages],
        "temperature": config.temperature if temperature is None else temperature,
        "max_tokens": max_tokens or config.max_tokens,
    }
    if tools:
        request["tools"] = [tool_to_openai(tool) for tool in tools]
    if seed is not None:
        request["seed"] = seed % 2**31  # Some servers take no more.
    return Memo(str(memo)).answer(request, model.answer) if memo else model.answer(request)
