"""A language model as a function from messages to a message, here or behind an endpoint."""

import functools
import json
import logging
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from k3.chat import (
    Renderer,
    Reply,
    load_renderer,
    message_to_openai,
    messages_from_openai,
    tool_to_openai,
    tools_from_openai,
)
from k3.chat.images import patchify
from k3.config.client import LanguageModelConfig
from k3.config.compute import Compute
from k3.errors import InfrastructureError, UserError
from k3.records.message import Message, Tool
from k3.records.storage import digest, files_in

if TYPE_CHECKING:
    from openai import OpenAI

    from k3.infer.engine import Engine

# What a language model is asked, and how that can fail.

RequestBody = dict[str, Any]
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


# Answers on disk, so that an interrupted stage does not pay for them twice.

VERSION = 1


class Memo:
    """One file an answer, so that any number of workers can share a folder or a bucket."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, self._root = fsspec.url_to_fs(url)

    def answer(self, request: RequestBody, ask: Callable[[RequestBody], Message]) -> Message:
        key = digest(request)
        folder = f"{self._root}/v{VERSION}/{key[:2]}"
        path = f"{folder}/{key}.json"
        # A file that a killed process left half written is no JSON, and is asked for again.
        with suppress(FileNotFoundError, ValueError):
            return messages_from_openai([json.loads(self._fs.cat_file(path))])[0]
        reply = ask(request)
        self._fs.makedirs(folder, exist_ok=True)
        self._fs.pipe_file(path, json.dumps(message_to_openai(reply)).encode())
        return reply


# A model behind an OpenAI-compatible endpoint.

_ABOUT_THE_REQUEST = (400, 413, 422)
_PASSING = (408, 409, 429)


class Endpoint:
    def __init__(self, config: LanguageModelConfig) -> None:
        assert config.url and config.model
        self.config, self.name = config, config.model
        self.url = config.url.rstrip("/").removesuffix("/chat/completions")

    def answer(self, request: RequestBody) -> Message:
        return self.complete(request)[0]

    def complete(self, request: RequestBody) -> tuple[Message, dict[str, Any]]:
        """The reply, and the whole document that it came in."""
        import openai

        config, key = self.config, self._key()
        client = _openai(self.url, key, config.retries, config.timeout_seconds)
        try:
            response = client.chat.completions.with_raw_response.create(
                **request, extra_headers={} if key else {"Authorization": openai.omit}
            )
        except openai.APIConnectionError as error:
            raise LanguageModelError(f"{self.url}: no answer: {error.message}") from None
        except openai.APIStatusError as error:
            status, text = error.status_code, " ".join(error.response.text.split())
            text = text.replace(key, "<key>") if key else text
            cause = f"{self.url}: status {status}: {text[:300]}"
            if status in _ABOUT_THE_REQUEST:
                raise RequestRefused(cause) from None
            if status in _PASSING or status >= 500:
                raise LanguageModelError(cause) from None
            raise UserError(f"{cause}; check url, model and api_key_env") from None
        try:
            document = response.http_response.json()
            reply = document["choices"][0]["message"]
            return messages_from_openai([reply | {"role": "assistant"}], "reply")[0], document
        except (ValueError, LookupError, TypeError, UserError) as error:
            cause = f"{self.url}: the answer is no chat completion: {error!r}"
            raise LanguageModelError(cause) from None

    def _key(self) -> str:
        name = self.config.api_key_env
        key = os.environ.get(name, "").strip() if name else ""
        if name and not key:
            raise UserError(f"api_key_env: the environment variable {name} is not set")
        return key


@functools.cache
def _openai(url: str, key: str, retries: int, timeout: float) -> "OpenAI":
    import openai

    def report(retry: Any) -> None:
        cause, wait = retry.status_code or retry.reason, retry.planned_delay
        logging.getLogger(__name__).warning("%s: %s; trying again in %.0f s", url, cause, wait)

    return openai.OpenAI(
        base_url=url,
        api_key=key or "none",  # Without one, the library would send OPENAI_API_KEY to this URL.
        max_retries=retries,
        timeout=timeout,
        on_retry=report,
        http_client=openai.DefaultHttpxClient(follow_redirects=False),
    )


# A model that runs in this process.


@dataclass(frozen=True)
class LocalModel:
    """Any model that k3 can serve, with its own renderer. One thread may ask at a time."""

    engine: "Engine"
    chat: Renderer

    def reply(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        effort: str | None = None,
        temperature: float,
        max_tokens: int,
        seed: int,
    ) -> Reply:
        from k3.infer import engine

        prompt = self.chat.render(messages, tools=tools, effort=effort or self.chat.default_effort)
        request = engine.Request(prompt.tokens, max_tokens, [*map(patchify, prompt.images)])
        sampling = engine.Sampling(self.chat.stop_ids, temperature, seed)
        try:
            (completion,) = self.engine.generate([request], sampling)
        except UserError as error:
            raise RequestRefused(str(error)) from None
        return self.chat.parse(completion.tokens, tools=tools)


_ONE_AT_A_TIME = threading.Lock()


class InProcess:
    def __init__(self, config: LanguageModelConfig) -> None:
        self.source = self.name = str(config.folder or config.model)
        if config.folder:
            # New weights in the same folder must not find the old ones' answers in a memo.
            files = [(name, path.stat()) for name, path in files_in(Path(config.folder))]
            self.name = digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])

    def answer(self, request: RequestBody) -> Message:
        messages = messages_from_openai(request["messages"])
        tools = tools_from_openai(request.get("tools"))
        settings = {key: request[key] for key in ("temperature", "max_tokens")}
        settings["seed"] = request.get("seed", secrets.randbits(31))
        with _ONE_AT_A_TIME:
            model = _load(self.source, self.name)
            if isinstance(model, LocalModel):
                return model.reply(messages, tools=tools, **settings).message
            return model.answer(messages, tools, **settings)


class _EncoderDecoder:
    """Such as T5, which no engine runs. It reads the messages' texts one after another."""

    def __init__(self, folder: Path, device: str) -> None:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        options: dict[str, Any] = {"trust_remote_code": False}
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, **options)
        self.model: Any = AutoModelForSeq2SeqLM.from_pretrained(
            folder, use_safetensors=True, **options
        ).to(device)

    def answer(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        temperature: float,
        max_tokens: int,
        seed: int,
    ) -> Message:
        import torch

        if tools or any(message.images for message in messages):
            raise UserError("an encoder-decoder model takes no tools and no images")
        text = "\n\n".join(message.text for message in messages)
        prompt = self.tokenizer(text, return_tensors="pt").input_ids.to(self.model.device)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            (row,) = self.model.generate(
                prompt, max_new_tokens=max_tokens, do_sample=bool(temperature), **sampling
            )
        return Message("assistant", self.tokenizer.decode(row, skip_special_tokens=True).strip())


@functools.cache
def _load(source: str, version: str) -> LocalModel | _EncoderDecoder:
    """`version` tells apart the models that one folder has held."""
    import torch

    from k3.checkpoint import hub, load_frozen
    from k3.infer.builtin import BuiltinEngine

    ownerless = "/" not in source and not Path(source).exists()
    folder = hub.HubModel(source, "main").folder() if ownerless else hub.locate(source)
    gpu = torch.cuda.is_available()
    compute = Compute(device="cuda", precision="bf16") if gpu else Compute()
    if hub.read_options(folder).get("is_encoder_decoder"):
        return _EncoderDecoder(folder, compute.device)
    model = load_frozen(folder, torch.device(compute.device))
    return LocalModel(BuiltinEngine(model, compute), load_renderer(folder))


# Opens the model that a recipe names.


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
    request: RequestBody = {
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
