"""From a request's body to what the engine is asked, within the server's limits."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, takewhile
from typing import Any

from llguidance import LLMatcher

from k3.chat import Renderer, TemplateRenderer, messages_from_openai, tools_from_openai
from k3.chat.grammar import OBJECT, Demands, is_strict, json_grammar, reply_grammar
from k3.chat.images import MAX_PIXELS, blank_image, patchify, read_image, token_count
from k3.chat.markup import EFFORT_ALIASES
from k3.chat.openai import Schema, wrapped_schema
from k3.chat.tokenizer import encodable
from k3.config.compute import Compute, ServeConfig
from k3.infer.engine import Request, Sampling
from k3.infer.steering import LIMITS, Steering
from k3.records.message import Image, Message, Tool
from k3.seeds import derive
from k3.serve.requests import MAX_CHOICES, ApiError, Body, ChatBody, TextBody

CHARACTERS_A_TOKEN = 16
"""Text beyond so many characters for each allowed token is refused without being tokenised."""
OPENING_TOKENS = 256
"""Plain prompts that agree this far are routed as one conversation."""
MAX_PROMPT_SCORES = 2**18
"""Log-probabilities of a request's prompts. More would hold others up while they became JSON."""


@dataclass(frozen=True)
class ReplyRules:
    """How the tokens of a chat's reply are read."""

    thinking: bool
    tools: Sequence[Tool]
    """Those that may be called."""
    most_calls: int | None
    begun: list[int] = field(default_factory=list)
    """Tokens that take a parser into the content, for a reply that the client has begun."""


@dataclass(frozen=True)
class ChoicePlan:
    """One choice of a response."""

    request: Request
    sampling: Sampling
    steering: Steering | None
    conversation: int
    rules: ReplyRules | None = None
    """None for plain text."""
    echo: str | None = None
    """The prompt, if the response is to start with it."""
    writes: bool = True
    image_tokens: int = 0
    """Of every frame: a measure of the memory that the images take once they are decoded."""


@dataclass(frozen=True)
class Planner:
    chat: Renderer
    compute: Compute
    takes_images: bool

    @property
    def config(self) -> ServeConfig:
        return self.compute.engine.serve

    def for_chat(self, body: ChatBody, *, decode: bool = False) -> list[ChoicePlan]:
        """Without `decode`, blanks stand for the images: enough to check and to size a request."""
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs: set logprobs to true as well", param="top_logprobs")
        read = partial(read_image, max_tokens=self.config.image_tokens)
        messages = messages_from_openai(body.messages, read=read) if decode else self._blanks(body)
        tools, options = tools_from_openai(body.tools), [body.tools, body.response_format]
        self._require_few(sum(map(_characters, messages)) + len(json.dumps(options)), "messages")
        demands = _demands(body, [*tools, *(tool for m in messages for tool in m.tools)])
        wanted = body.max_completion_tokens or body.max_tokens
        request = self._request(wanted, self._prompt(body, messages, tools, demands))
        grammar = self._grammar(body, demands)
        steering = self._steering(body, len(request.tokens), grammar)
        images = [image for message in messages for image in message.images]
        held = sum(token_count(image) * len(image.frames) for image in images)
        if decode:
            request = replace(request, pictures=[patchify(image) for image in images])

        begun = self._begun(body.thinking) if body.continue_final_message else []
        rules = ReplyRules(body.thinking, demands.tools, None if demands.parallel else 1, begun)
        # Later turns repeat the first one, so they reach the replica that has its cache.
        opening = len(list(takewhile(lambda message: message.role != "user", messages))) + 1
        conversation = derive(body.prompt_cache_key or json.dumps(body.messages[:opening]))
        return [
            ChoicePlan(request, sampling, steering, conversation, rules, image_tokens=held)
            for sampling in self._samplings(body, self.chat.stop_ids, body.top_logprobs)
        ]

    def for_text(self, body: TextBody) -> list[ChoicePlan]:
        prompt = body.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if several else [prompt]
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"prompt: at most {MAX_CHOICES} choices in all", param="prompt")
        if not (writes := body.max_tokens != 0) and not body.echo:
            raise ApiError(400, "max_tokens: 0 needs echo", param="max_tokens")
        self._require_few(len(json.dumps(body.response_format)), "response_format")
        schema = _schema(body.response_format)
        grammar = None if schema is None else _valid(json_grammar(schema), "response_format")
        plans, scored = [], body.echo and body.logprobs is not None
        stops = (*self.chat.stop_ids, self.chat.tokenizer.eos)
        for prompt in prompts:
            tokens = self._tokens(prompt)
            request = self._request(body.max_tokens if writes else 1, tokens, "prompt")
            steering = self._steering(body, len(tokens), grammar)
            conversation = derive(body.prompt_cache_key or str(tokens[:OPENING_TOKENS]))
            echo = None
            if body.echo:
                echo = prompt if isinstance(prompt, str) else self.chat.decode(tokens)
            for sampling in self._samplings(body, stops, body.logprobs, score_prompt=scored):
                plans.append(
                    ChoicePlan(request, sampling, steering, conversation, None, echo, writes)
                )
        scores = sum(len(plan.request.tokens) for plan in plans) * (1 + (body.logprobs or 0))
        if scored and scores > MAX_PROMPT_SCORES:
            message = f"logprobs: echo would give {scores:,}; the limit is {MAX_PROMPT_SCORES:,}"
            raise ApiError(400, message, param="logprobs")
        return plans

    def _blanks(self, body: ChatBody) -> list[Message]:
        pixels = 0

        def blank(content: bytes) -> Image:
            nonlocal pixels
            if not self.takes_images:
                raise ApiError(400, "messages: this model takes no images", param="messages")
            image, own = blank_image(content, self.config.image_tokens)
            pixels += own
            return image

        messages = messages_from_openai(body.messages, read=blank)
        if pixels > MAX_PIXELS:
            message = f"messages: the images have {pixels:,} pixels; the limit is {MAX_PIXELS:,}"
            raise ApiError(400, message, param="messages")
        return messages

    def _prompt(
        self, body: ChatBody, messages: Sequence[Message], tools: Sequence[Tool], demands: Demands
    ) -> list[int]:
        effort = body.reasoning_effort or self.chat.default_effort
        render = partial(
            self.chat.render,
            tools=tools,
            effort=effort and EFFORT_ALIASES.get(effort, effort),
            thinking=body.thinking,
        )
        if body.add_generation_prompt == body.continue_final_message:
            message = "set one of add_generation_prompt and continue_final_message, and one only"
            raise ApiError(400, message, param="add_generation_prompt")
        if not body.continue_final_message:
            choice = "required" if demands.required else str(body.tool_choice)
            return render(messages, tool_choice=choice, response_format=body.response_format).tokens
        *history, last = messages
        if last.role != "assistant" or last.tool_calls or last.images or demands.binding:
            message = (
                "continue_final_message: it needs a last message of the assistant's that is text, "
                "and goes with no enforced format or tool"
            )
            raise ApiError(400, message, param="continue_final_message")
        # Two renderings part where the text ends, whatever a format closes it with.
        both = ([*history, replace(last, content=last.text + end)] for end in "\x01\x02")
        return _common_start(*(render(said, prompt=False).tokens for said in both))

    def _begun(self, thinking: bool) -> list[int]:
        def sampled(end: str) -> list[int]:
            said = [Message("user", "?"), Message("assistant", f"So{end}", "So")]
            shown = self.chat.render(said, thinking=thinking, prompt=False)
            return list(compress(shown.tokens, shown.mask))

        return _common_start(sampled("\x01"), sampled("\x02"))

    def _grammar(self, body: ChatBody, demands: Demands) -> str | None:
        """Without one, a call of a tool that was not declared is still dropped."""
        param = "tools" if demands.schema is None else "response_format"
        optional = body.continue_final_message or self.compute.engine.name != "builtin"
        if not demands.binding and (optional or not demands.tools):
            return None
        for tool in filter(is_strict, demands.tools):
            _valid(json_grammar(tool.parameters), "tools", f"{tool.name}: ")
        grammar = reply_grammar(self.chat, demands, body.thinking, bool(body.reasoning_effort))
        if grammar is None and demands.binding:
            message = "tools: nothing can be enforced on this model's form of a tool call"
            raise ApiError(400, message, param="tools")
        return grammar and _valid(grammar, param)

    def _steering(self, body: Body, start: int, grammar: str | None) -> Steering | None:
        bias = {int(token): value for token, value in body.logit_bias.items()}
        if max(bias, default=0) >= (size := self.chat.tokenizer.vocab_size):
            raise ApiError(400, f"logit_bias: token ids are below {size}", param="logit_bias")
        steering = Steering(
            start,
            body.presence_penalty,
            body.frequency_penalty,
            body.repetition_penalty,
            body.min_p,
            bias,
            grammar,
        )
        return None if steering == Steering(start) else steering

    def _tokens(self, prompt: object) -> list[int]:
        chat = self.chat
        if isinstance(prompt, str | list):
            self._require_few(len(prompt), "prompt")
        if isinstance(prompt, str):
            encode = (
                chat.tokenizer.encode_raw if isinstance(chat, TemplateRenderer) else chat.encode
            )
            return encode(prompt) or [chat.tokenizer.bos]
        ids = range(chat.tokenizer.vocab_size)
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

    def _samplings(
        self, body: Body, stops: Sequence[int], top: int | None, *, score_prompt: bool = False
    ) -> list[Sampling]:
        seed = secrets.randbits(63) if body.seed is None else body.seed
        return [
            Sampling(
                stops,
                body.temperature,
                derive(seed, choice),
                top_p=body.top_p,
                top_k=max(0, body.top_k),
                alternatives=top or 0,
                score_prompt=score_prompt,
                needs_log_probs=top is not None,
            )
            for choice in range(body.n)
        ]


def _characters(message: Message) -> int:
    rest = (message.name, message.tool_calls, message.tools)
    return len(message.text) + len(message.thinking) + sum(len(str(part)) for part in rest if part)


def _demands(body: ChatBody, tools: Sequence[Tool]) -> Demands:
    choice, schema = body.tool_choice, _schema(body.response_format)
    if choice in ("none", "auto"):
        return Demands(() if choice == "none" else tools, False, body.parallel_tool_calls, schema)
    if isinstance(choice, dict):
        function = choice.get("function")
        tools = [t for t in tools if isinstance(function, dict) and t.name == function.get("name")]
    if not tools:
        raise ApiError(400, "tool_choice: it must name a function among tools", param="tool_choice")
    return Demands(tools, True, body.parallel_tool_calls and choice == "required", schema)


def _schema(response_format: dict[str, Any] | None) -> Schema | None:
    match kind := (response_format or {}).get("type"):
        case None | "text":
            return None
        case "json_object":
            return OBJECT
        case "json_schema" if isinstance(schema := wrapped_schema(response_format or {}), dict):
            return schema
    expected = "a JSON schema" if kind == "json_schema" else "text, json_object or json_schema"
    raise ApiError(400, f"response_format: expected {expected}", param="response_format")


def _valid(grammar: str, param: str, place: str = "") -> str:
    if error := LLMatcher.validate_grammar(encodable(grammar), limits=LIMITS):
        cause = error.splitlines()[0][:300]
        raise ApiError(400, f"{param}: {place}it cannot be enforced: {cause}", param=param)
    return encodable(grammar)


def _common_start(first: list[int], second: list[int]) -> list[int]:
    pairs = zip(first, second, strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
