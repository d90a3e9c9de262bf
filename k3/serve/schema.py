"""The bodies of requests. A field that would change the output and is not built is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from k3.serve.errors import ApiError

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
