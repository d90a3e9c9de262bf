"""From a request's body to what the engine is asked, within the server's limits."""

import base64
import io
import json
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

import aiohttp
import PIL.Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from yarl import URL

from k3.chat import Renderer, messages_from_openai, text_pieces, tools_from_openai
from k3.chat.images import MAX_PIXELS, patchify
from k3.config.compute import ServeConfig
from k3.infer.engine import Request, Sampling
from k3.records.message import Message, Tool, ToolCall
from k3.seeds import derive

# A refusal, in OpenAI's shape.

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


# The images in a request: how many, how large, and from where.

MAX_IMAGES = 32
FETCH_SECONDS = 10
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")


def sources(messages: list[Any]) -> list[tuple[dict[str, Any], str]]:
    """Each image's part and URL. What is malformed is left for the reader of messages to word."""

    def found() -> Iterator[tuple[dict[str, Any], str]]:
        for message in messages:
            content = message.get("content") if isinstance(message, dict) else None
            for part in content if isinstance(content, list) else ():
                if isinstance(part, dict) and part.get("type") in ("image_url", "image"):
                    source = part.get(part["type"])
                    url = source.get("url") if isinstance(source, dict) else source
                    if isinstance(url, str):
                        yield part, url

    if len(images := list(found())) > MAX_IMAGES:
        raise ApiError(400, f"messages: more than {MAX_IMAGES} images", param="messages")
    return images


def require_small(messages: list[Any]) -> None:
    """Goes by the headers, since a few kilobytes can unpack to gigabytes."""
    pixels = 0
    for _, url in sources(messages):
        # The reader of messages refuses a damaged file, with its place.
        with suppress(Exception):
            content = io.BytesIO(base64.b64decode(url.partition(",")[2]))
            with PIL.Image.open(content, formats=FORMATS) as opened:
                pixels += opened.width * opened.height
    if pixels > MAX_PIXELS:
        message = f"messages: the images have {pixels:,} pixels; the limit is {MAX_PIXELS:,}"
        raise ApiError(400, message, param="messages")


async def inline(messages: list[Any], hosts: Collection[str], most_bytes: int) -> None:
    """Replaces addresses on the allowed hosts by data URLs. A redirect is never followed."""
    for part, address in sources(messages):
        if address.startswith("data:"):
            continue
        content = await _fetch(_allowed(address, hosts), most_bytes)
        most_bytes -= len(content)
        part[part["type"]] = "data:image/*;base64," + base64.b64encode(content).decode()


def _allowed(address: str, hosts: Collection[str]) -> URL:
    with suppress(ValueError):
        url = URL(address)
        if url.scheme in ("http", "https") and url.host_port_subcomponent in hosts:
            return url
    message = "messages: this server does not fetch that address; send a data:…;base64, URL"
    raise ApiError(400, message, param="messages", code="invalid_image_url")


async def _fetch(url: URL, most_bytes: int) -> bytes:
    content = bytearray()
    try:
        timeout = aiohttp.ClientTimeout(FETCH_SECONDS)
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise ValueError(f"the status is {response.status}")
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > most_bytes:
                    raise ValueError("the images are larger than a request may be")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        message = f"messages: cannot fetch an image from {url.host}: {str(error) or 'no answer'}"
        raise ApiError(400, message, param="messages", code="invalid_image_url") from None
    return bytes(content)


# The bodies of requests. A field that would change the output and is not built is refused.

MAX_CHOICES = 16
MAX_MESSAGES = 4096
MAX_TOOLS = 128

Stop = Annotated[str, Field(min_length=1, max_length=256)]

_UNBUILT: dict[str, object] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "functions": [],
    "function_call": None,
    "modalities": ["text"],
    "audio": None,
}
"""Each with the one value that is accepted, because it asks for nothing."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = False


class Body(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            fields = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = {key: value for key, value in fields.items() if value is not None}
        for key, neutral in _UNBUILT.items():
            if fields.get(key, neutral) != neutral:
                message = f"{key}: this server does not implement it; leave it out"
                raise ApiError(400, message, param=key, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)
            # Of a union's complaints, the one that is not about the type says the most.
            fault = min(faults, key=lambda fault: fault["type"].endswith("_type"))
            key = str(fault["loc"][0]) if fault["loc"] else "body"
            raise ApiError(400, f"{key}: {fault['msg']}", param=key) from None


class ChatBody(Body):
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] = "max"
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class TextBody(Body):
    prompt: Any
    """Text or token ids, or a list of either."""
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)


CHARACTERS_A_TOKEN = 16
"""Text beyond so many characters for each allowed token is refused without being tokenised."""
OPENING_TOKENS = 256
"""Plain prompts that agree this far are routed as one conversation."""
EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}


@dataclass(frozen=True)
class ChoicePlan:
    """One choice of a response."""

    request: Request
    sampling: Sampling
    conversation: int
    thinking: bool = False
    forced: list[int] = field(default_factory=list)
    """Tokens that take the model from the end of its thinking into a tool call."""


@dataclass(frozen=True)
class Planner:
    chat: Renderer
    config: ServeConfig

    def for_chat(self, body: ChatBody) -> list[ChoicePlan]:
        require_small(body.messages)
        messages, tools = messages_from_openai(body.messages), tools_from_openai(body.tools)
        thinking = body.reasoning_effort != "none"
        names = _callable(body, [*tools, *(tool for m in messages for tool in m.tools)])
        settings: dict[str, Any] = {
            "tools": tools,
            "effort": EFFORTS.get(body.reasoning_effort, body.reasoning_effort),
            "thinking": thinking,
            "tool_choice": "required" if names else body.tool_choice,
            "response_format": body.response_format,
        }
        self._require_few(sum(map(len, text_pieces(messages, **settings))), "messages")
        prompt = self.chat.render(messages, **settings)
        request = self._request(body.max_completion_tokens or body.max_tokens, prompt.tokens)
        request = replace(request, pictures=[patchify(image) for image in prompt.images])
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs: set logprobs to true as well", param="top_logprobs")
        # Later turns repeat the first one, so they reach the replica that has its cache.
        opening = len(list(takewhile(lambda message: message.role != "user", messages))) + 1
        conversation = derive(body.prompt_cache_key or json.dumps(body.messages[:opening]))
        forced = self._opening_of_call(names, thinking) if names else []
        return [
            ChoicePlan(request, sampling, conversation, thinking, forced)
            for sampling in self._samplings(body, body.top_logprobs)
        ]

    def for_text(self, body: TextBody) -> list[ChoicePlan]:
        prompt = body.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if several else [prompt]
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"prompt: at most {MAX_CHOICES} choices in all", param="prompt")
        plans = []
        for tokens in map(self._tokens, prompts):
            request = self._request(body.max_tokens, tokens, "prompt")
            conversation = derive(body.prompt_cache_key or str(tokens[:OPENING_TOKENS]))
            plans += [
                ChoicePlan(request, s, conversation) for s in self._samplings(body, body.logprobs)
            ]
        return plans

    def _tokens(self, prompt: object) -> list[int]:
        tokenizer = self.chat.tokenizer
        if isinstance(prompt, str | list):
            self._require_few(len(prompt), "prompt")
        if isinstance(prompt, str):
            return tokenizer.encode(prompt) or [tokenizer.bos]
        ids = range(tokenizer.vocab_size)
        if isinstance(prompt, list) and all(
            type(token) is int and token in ids for token in prompt
        ):
            return prompt
        message = f"prompt: expected text, token ids below {len(ids)}, or a list of either"
        raise ApiError(400, message, param="prompt")

    def _require_few(self, characters: int, param: str) -> None:
        if characters > (most := CHARACTERS_A_TOKEN * self.config.classes[-1].prompt_tokens):
            message = f"{param}: {characters} characters; the limit is {most}"
            raise ApiError(400, message, param=param, code="context_length_exceeded")

    def _request(self, wanted: int | None, tokens: list[int], param: str = "messages") -> Request:
        if len(tokens) > (most := self.config.classes[-1].prompt_tokens):
            message = f"{param}: {len(tokens)} tokens; the limit is {most}"
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        if wanted and wanted > self.config.max_tokens:
            message = f"max_tokens: the limit is {self.config.max_tokens}"
            raise ApiError(400, message, param="max_tokens")
        return Request(tokens, wanted or self.config.max_tokens)

    def _samplings(self, body: Body, alternatives: int | None) -> list[Sampling]:
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return [
            Sampling(
                self.chat.stop_ids,
                body.temperature,
                derive(seed, choice),
                top_p=body.top_p,
                top_k=max(0, body.top_k),
                alternatives=alternatives or 0,
            )
            for choice in range(body.n)
        ]

    def _opening_of_call(self, names: Sequence[str], thinking: bool) -> list[int]:
        """The tokens with which a call to any of `names` starts, after an empty thought."""
        openings, ids = [], self.chat.tokenizer
        for name in names:
            message = Message("assistant", tool_calls=(ToolCall(name, {}),))
            whole = self.chat.render([message], effort=None, thinking=thinking, prompt=False)
            tokens = whole.tokens[whole.mask.index(True) :]
            call = len(tokens) - tokens[::-1].index(ids.open)
            openings.append(tokens[: tokens.index(ids.sep, call) + 1])
        columns = zip(*openings, strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _callable(body: ChatBody, tools: Sequence[Tool]) -> list[str]:
    """The tools of which one must be called; none if the model is free."""
    choice, names = body.tool_choice, [tool.name for tool in tools]
    if isinstance(choice, dict):
        function = choice.get("function")
        names = [n for n in names if isinstance(function, dict) and n == function.get("name")]
    elif choice != "required":
        return []
    if not names:
        raise ApiError(400, "tool_choice: it must name a function among tools", param="tool_choice")
    return names
