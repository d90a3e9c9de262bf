"""A language model as a function from messages to a message."""

import functools
import json
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from k3.chat.openai import message_to_openai, messages_from_openai, read_arguments, tool_to_openai
from k3.config.client import LanguageModelConfig
from k3.config.section import needs_extra
from k3.errors import InfrastructureError, UserError
from k3.records.message import Message, Tool, ToolCall
from k3.records.storage import digest, files_in

# What a language model is asked, and how that can fail.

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


# Answers on disk, so that an interrupted stage does not pay for them twice.

VERSION = 1


class Memo:
    """One file an answer, so that any number of workers can share a folder or a bucket."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, self._root = fsspec.url_to_fs(url)

    def answer(self, request: Request, ask: Callable[[Request], Message]) -> Message:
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

LONGEST_WAIT = 60.0
_ABOUT_THE_REQUEST = (400, 413, 422)
_PASSING = (408, 409, 425, 429)


@dataclass
class _Setback(Exception):
    cause: str
    retry_after: float = 0.0


class Endpoint:
    def __init__(self, config: LanguageModelConfig) -> None:
        assert config.url and config.model
        self.config, self.name = config, config.model
        self.url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"

    def answer(self, request: Request) -> Message:
        return self.complete(request)[0]

    def complete(self, request: Request) -> tuple[Message, dict[str, Any]]:
        """The reply, and the whole document that it came in."""
        tries = 0
        while True:
            try:
                return self._try(request)
            except _Setback as setback:
                if (tries := tries + 1) > self.config.retries:
                    raise LanguageModelError(
                        f"{self.url}: no answer in {tries} tries: {setback.cause}"
                    ) from None
                # The jitter keeps workers that failed together from returning together.
                wait = self.config.backoff_seconds * 2 ** (tries - 1) * random.uniform(0.75, 1.25)
                wait = min(LONGEST_WAIT, max(wait, setback.retry_after))
                logging.getLogger(__name__).warning(
                    "%s: %s; trying again in %.0f s", self.url, setback.cause, wait
                )
                time.sleep(wait)

    def _try(self, request: Request) -> tuple[Message, dict[str, Any]]:
        import requests

        key = self._key()
        try:
            response = requests.post(
                self.url,
                json=request,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=self.config.timeout_seconds,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            raise _Setback(type(error).__name__) from None
        status = response.status_code
        if status != 200:
            text = response.text.replace(key, "<key>") if key else response.text
            cause = f"status {status}: {' '.join(text.split())[:300]}"
            if status in _PASSING or status >= 500:
                after = response.headers.get("Retry-After", "")
                raise _Setback(cause, float(after) if after.isdecimal() else 0.0)
            if status in _ABOUT_THE_REQUEST:
                raise RequestRefused(f"{self.url}: {cause}")
            raise UserError(f"{self.url}: {cause}; check url, model and api_key_env")
        try:
            document = response.json()
            reply = document["choices"][0]["message"]
            return messages_from_openai([reply | {"role": "assistant"}], "reply")[0], document
        except (ValueError, LookupError, TypeError, UserError) as error:
            raise _Setback(f"the answer is no chat completion: {error!r}") from None

    def _key(self) -> str:
        name = self.config.api_key_env
        key = os.environ.get(name, "").strip() if name else ""
        if name and not key:
            raise UserError(f"api_key_env: the environment variable {name} is not set")
        return key


# A model that runs in this process, through `transformers`.

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ONE_AT_A_TIME = threading.Lock()
"""Sampling draws from PyTorch's global generator."""


class InProcess:
    def __init__(self, config: LanguageModelConfig) -> None:
        self.source = self.name = str(config.folder or config.model)
        if config.folder:
            # New weights in the same folder must not find the old ones' answers in a memo.
            files = [(name, path.stat()) for name, path in files_in(Path(config.folder))]
            self.name = digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in files])

    def answer(self, request: Request) -> Message:
        with _ONE_AT_A_TIME:
            tokenizer, model = _load(self.source)
            prompt = self._prompt(tokenizer, request)
            tokens = tokenizer(
                prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt"
            ).input_ids
            context = getattr(model.config, "max_position_embeddings", None) or 2**31
            if (room := context - tokens.shape[1]) <= 0:
                raise RequestRefused(
                    f"{self.source}: {tokens.shape[1]} tokens exceed its context of {context}"
                )
            written = _generate(model, tokens, min(room, request["max_tokens"]), request)
            return _message(tokenizer.decode(written, skip_special_tokens=True))

    def _prompt(self, tokenizer: Any, request: Request) -> str:
        messages, tools = request["messages"], request.get("tools")
        if not all(isinstance(message["content"], str) for message in messages):
            raise UserError(f"{self.source}: only a model behind a url can be shown pictures")
        if tools and "tools" not in str(tokenizer.chat_template):
            raise UserError(f"{self.source}: its chat template takes no tools")
        if not tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        return str(
            tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False
            )
        )


@functools.cache
def _load(source: str) -> tuple[Any, Any]:
    with needs_extra("transformers", f"running {source} in process"):
        import torch
        import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        gpu = torch.cuda.is_available()
        model = kind.from_pretrained(
            source, dtype="auto" if gpu else torch.float32, use_safetensors=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{source}: cannot be loaded: {str(error).splitlines()[0]}") from None
    return tokenizer, model.to("cuda" if gpu else "cpu")


def _generate(model: Any, tokens: Any, limit: int, request: Request) -> list[int]:
    import torch

    temperature, tokens = request["temperature"], tokens.to(model.device)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    with torch.random.fork_rng(enabled="seed" in request):
        if "seed" in request:
            torch.manual_seed(request["seed"])
        (row,) = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=limit,
            do_sample=bool(temperature),
            **sampling,
        )
    return list(row[0 if model.config.is_encoder_decoder else tokens.shape[1] :].tolist())


def _message(text: str) -> Message:
    """Reads the `<think>` and `<tool_call>` tags that most open models write."""
    thought = _THOUGHT.match(text)
    calls = []

    def take(match: re.Match[str]) -> str:
        call = read_arguments(match[1])
        if isinstance(call, str) or not isinstance(call.get("name"), str):
            return match[0]
        calls.append(ToolCall(call["name"], call.get("arguments") or {}))
        return ""

    content = _CALL.sub(take, text[thought.end() if thought else 0 :]).strip()
    return Message("assistant", content, thought[1].strip() if thought else "", tuple(calls))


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
