"""What clients send: the bodies, the images in them, and how either is refused.

A field that would change the output and is not built is refused, never ignored.
"""

import base64
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import aiohttp
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from yarl import URL

MAX_CHOICES = 16
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_IMAGES = 32
MAX_BIASES = 1024
FETCH_SECONDS = 10

Stop = Annotated[str, Field(min_length=1, max_length=256)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_UNBUILT: dict[str, object] = {
    "best_of": 1,
    "suffix": "",
    "functions": [],
    "function_call": None,
    "modalities": ["text"],
    "audio": None,
}
"""Each with the one value that is accepted, because it asks for nothing."""
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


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
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[TokenId, Bias] = Field({}, max_length=MAX_BIASES)
    response_format: dict[str, Any] | None = None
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
    reasoning_effort: EffortName | None = None
    enable_thinking: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking"], bool] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: Literal[False] = False
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    def thinking(self) -> bool:
        switches = (self.enable_thinking, *self.chat_template_kwargs.values())
        return all(switches) and self.reasoning_effort != "none"


class TextBody(Body):
    prompt: Any
    """Text or token ids, or a list of either."""
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


def image_sources(messages: list[Any]) -> list[tuple[dict[str, Any], str]]:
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


async def inline_images(messages: list[Any], hosts: Collection[str], most_bytes: int) -> None:
    """Replaces addresses on the allowed hosts by data URLs. A redirect is never followed."""
    for part, address in image_sources(messages):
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
