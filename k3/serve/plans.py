"""From a request's body to what the engine is asked, within the server's limits."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from k3.chat import ChatFormat, messages_from_openai, text_pieces, tools_from_openai
from k3.chat.pictures import patchify
from k3.config.engine import ServeConfig
from k3.infer import Request, Sampling
from k3.records.message import Message, Tool, ToolCall
from k3.seeds import derive
from k3.serve import pictures
from k3.serve.errors import ApiError
from k3.serve.schema import MAX_CHOICES, Body, ChatBody, TextBody

CHARACTERS_A_TOKEN = 16
"""Text beyond so many characters for each allowed token is refused without being tokenised."""
OPENING_TOKENS = 256
"""Plain prompts that agree this far are routed as one conversation."""
EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}


@dataclass(frozen=True)
class Plan:
    """One choice of a response."""

    request: Request
    sampling: Sampling
    conversation: int
    thinking: bool = False
    forced: list[int] = field(default_factory=list)
    """Tokens that take the model from the end of its thinking into a tool call."""


@dataclass(frozen=True)
class Planner:
    chat: ChatFormat
    config: ServeConfig

    def for_chat(self, body: ChatBody) -> list[Plan]:
        pictures.require_small(body.messages)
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
        request = replace(request, pictures=[patchify(picture) for picture in prompt.pictures])
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs: set logprobs to true as well", param="top_logprobs")
        # Later turns repeat the first one, so they reach the replica that has its cache.
        opening = len(list(takewhile(lambda message: message.role != "user", messages))) + 1
        conversation = derive(body.prompt_cache_key or json.dumps(body.messages[:opening]))
        forced = self._opening_of_call(names, thinking) if names else []
        return [
            Plan(request, sampling, conversation, thinking, forced)
            for sampling in self._samplings(body, body.top_logprobs)
        ]

    def for_text(self, body: TextBody) -> list[Plan]:
        prompt = body.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if several else [prompt]
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"prompt: at most {MAX_CHOICES} choices in all", param="prompt")
        plans = []
        for tokens in map(self._tokens, prompts):
            request = self._request(body.max_tokens, tokens, "prompt")
            conversation = derive(body.prompt_cache_key or str(tokens[:OPENING_TOKENS]))
            plans += [Plan(request, s, conversation) for s in self._samplings(body, body.logprobs)]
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
                self.chat.tokenizer.end_of_msg,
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
