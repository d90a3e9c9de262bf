"""From sampled tokens to OpenAI's JSON, whole or streamed."""

import asyncio
import codecs
import json
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from k3.chat import Renderer, TokenizerLike
from k3.infer.engine import Completion
from k3.records.message import ToolCall
from k3.serve.metrics import Metrics
from k3.serve.plans import ChoicePlan, ReplyRules
from k3.serve.replica import ReplicaRouter
from k3.serve.worker import Order


@dataclass(frozen=True)
class Scored:
    token: int
    log_prob: float | None
    """None for the first token of a prompt."""
    alternatives: dict[int, float]


@dataclass
class Piece:
    """A part of one choice; the last one has a `finish`."""

    text: str = ""
    thinking: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    finish: str | None = None

    def add(self, more: "Piece") -> None:
        self.text += more.text
        self.thinking += more.thinking
        self.calls += more.calls
        self.scores += more.scores
        self.finish = more.finish


class StopStrings:
    """Passes text on, holding back an end that may yet grow into a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.hit = stops, "", False

    def feed(self, more: str) -> str:
        text = self.held + more
        found = [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.hit = "", True
            return text[: min(found)[1]]
        safe = 0
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self.stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]


class ReplyReader:
    """Reads a chat's reply by its `rules`, and plain text without any."""

    def __init__(
        self, chat: Renderer, rules: ReplyRules | None, stops: Sequence[str], scores: bool
    ) -> None:
        self.chat, self.rules, self.stops, self.scores = chat, rules, StopStrings(stops), scores
        self.tokens = self.calls = 0
        self._parser = chat.parser(rules.thinking, rules.tools) if rules else None
        if rules and self._parser:
            self._parser.feed(rules.begun)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unspoken: list[Scored] = []
        """Tokens that made no text yet: a part of a character, or markup."""

    @property
    def thinking_tokens(self) -> int:
        counted = self._parser and self.rules and not self.rules.begun
        return self._parser.reply().thinking_tokens if self._parser and counted else 0

    def read(self, new: Completion) -> Piece:
        """Tokens beyond a stop string, or beyond the last allowed call, are not counted."""
        piece = Piece()
        for index, token in enumerate(new.tokens):
            self.tokens += 1
            text = self._feed(token, piece, new.finish != "paused" and index + 1 == len(new.tokens))
            if self.scores:
                likeliest = new.alternatives[index] if new.alternatives else {}
                self._score(Scored(token, float(new.log_probs[index]), likeliest), text, piece)
            piece.text += self.stops.feed(text) if self.stops.stops else text
            if self.stops.hit or (self.rules and self.calls == self.rules.most_calls):
                return self._finish(piece, "stop")
        return self._finish(piece, new.finish) if new.finish != "paused" else piece

    def _feed(self, token: int, piece: Piece, final: bool) -> str:
        if not (self._parser and self.rules):
            tokenizer = self.chat.tokenizer
            if token in (*self.chat.stop_ids, tokenizer.eos) or token >= tokenizer.vocab_size:
                return ""
            return self._utf8.decode(tokenizer.token_bytes[token])
        delta = self._parser.feed([token], final)
        if delta.thinking:
            piece.thinking += delta.thinking
            self._unspoken.clear()
        if delta.tool_calls:
            names = {tool.name for tool in self.rules.tools}
            calls = [call for call in delta.tool_calls if call.name in names]
            piece.calls += calls[: self.rules.most_calls]
            self.calls += len(calls[: self.rules.most_calls])
        return delta.content

    def _score(self, scored: Scored, text: str, piece: Piece) -> None:
        """Of a chat, only the tokens of the answer's text are reported."""
        plain, ordinary = self.rules is None, not self.chat.tokenizer.is_special(scored.token)
        if ordinary or plain:
            self._unspoken.append(scored)
        if text or plain:
            piece.scores += self._unspoken
        if text or plain or not ordinary:
            self._unspoken.clear()

    def _finish(self, piece: Piece, finish: str) -> Piece:
        if not self.stops.hit:
            piece.text += self.stops.held + self._utf8.decode(b"", final=True)
        piece.finish = "tool_calls" if self.calls and finish == "stop" else finish
        return piece


@dataclass
class Choice:
    plan: ChoicePlan
    reader: ReplyReader
    live: bool
    cached: int | None = None
    """Known with the first token."""
    passes: int = 0

    async def pieces(self, router: ReplicaRouter) -> AsyncGenerator[Piece, None]:
        plan = self.plan
        order = Order(plan.request, plan.sampling, self.live, plan.steering)
        async with aclosing(router.generate(order, plan.conversation)) as parts:
            async for part in parts:
                self.passes = part.passes
                if self.cached is None:
                    self.cached = min(part.cached, len(plan.request.tokens))
                    if plan.echo is not None:
                        yield self._echo(plan.echo, part.prompt_scores)
                if not plan.writes:
                    return
                yield (piece := self.reader.read(part))
                if piece.finish:
                    return

    def _echo(self, text: str, scores: Sequence[dict[int, float]]) -> Piece:
        piece = Piece(text, finish=None if self.plan.writes else "length")
        if self.reader.scores:
            first, *rest = self.plan.request.tokens
            piece.scores = [Scored(first, None, {})]
            piece.scores += [Scored(t, own[t], own) for t, own in zip(rest, scores, strict=True)]
        return piece


async def merged(
    choices: Sequence[Choice], router: ReplicaRouter, metrics: Metrics, started: float
) -> AsyncGenerator[tuple[int, Piece], None]:
    """Each piece with its choice's index. Closing this ends them all."""
    pieces: asyncio.Queue[tuple[int, Piece] | Exception] = asyncio.Queue()

    async def run(index: int, choice: Choice) -> None:
        prompt = len(choice.plan.request.tokens)
        size, first = str(router.classes[router.size_of(prompt)].prompt_tokens), True
        try:
            async with aclosing(choice.pieces(router)) as own:
                async for piece in own:
                    if first and choice.cached is not None:
                        metrics.first_token.labels(size).observe(time.monotonic() - started)
                        metrics.tokens.labels("prompt").inc(prompt)
                        metrics.tokens.labels("cached").inc(choice.cached)
                        first = False
                    pieces.put_nowait((index, piece))
            metrics.duration.labels(size).observe(time.monotonic() - started)
        except Exception as error:
            pieces.put_nowait(error)
        finally:
            metrics.tokens.labels("completion").inc(choice.reader.tokens)
            metrics.passes.inc(choice.passes)

    tasks = [asyncio.create_task(run(*numbered)) for numbered in enumerate(choices)]
    try:
        unfinished = len(tasks)
        while unfinished:
            if isinstance(item := await pieces.get(), Exception):
                raise item
            unfinished -= item[1].finish is not None
            yield item
    finally:
        for task in tasks:
            task.cancel()


Json = dict[str, Any]
LEAST_LOG_PROB = -9999.0
"""What OpenAI reports for a token that is out of the question; JSON has no infinity."""


class Responses:
    """For one request."""

    def __init__(self, model: str, tokenizer: TokenizerLike, *, chat: bool, scores: bool) -> None:
        self.tokenizer, self.chat, self.scores = tokenizer, chat, scores
        identity = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._calls: dict[int, int] = defaultdict(int)
        self._characters: dict[int, int] = defaultdict(int)
        self._begun: set[int] = set()

    def whole(self, pieces: Sequence[Piece], usage: Json) -> Json:
        choices = [self._choice(*numbered, "message") for numbered in enumerate(pieces)]
        kind = "chat.completion" if self.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def chunk(self, index: int, piece: Piece) -> Json | None:
        """None for a piece of mere markup."""
        said = piece.text or piece.thinking or piece.calls or piece.scores or piece.finish
        if index in self._begun and not said:
            return None
        choice = self._choice(index, piece, "delta")
        self._begun.add(index)
        return self.last_chunk(None) | {"choices": [choice]}

    def last_chunk(self, usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return {**self._head, "object": kind, "choices": [], "usage": usage}

    def _choice(self, index: int, piece: Piece, key: str) -> Json:
        choice: Json = {"index": index, "finish_reason": piece.finish, "logprobs": None}
        if self.scores:
            choice["logprobs"] = (self._chat_scores if self.chat else self._text_scores)(
                index, piece
            )
        if not self.chat:
            return choice | {"text": piece.text}
        message: Json = {} if index in self._begun else {"role": "assistant"}
        if piece.text or key == "message":
            message["content"] = piece.text or (None if piece.calls else "")
        if piece.thinking:
            message["reasoning_content"] = piece.thinking
        if piece.calls:
            numbered = enumerate(piece.calls, self._calls[index])
            message["tool_calls"] = [
                _call(call) | ({"index": number} if key == "delta" else {})
                for number, call in numbered
            ]
            self._calls[index] += len(piece.calls)
        return choice | {key: message}

    def _chat_scores(self, index: int, piece: Piece) -> Json:
        def entry(token: int, log_prob: float | None) -> Json:
            spelling = {"token": self._text(token), "bytes": list(self._bytes(token))}
            return spelling | {"logprob": _finite(log_prob)}

        content = [
            entry(s.token, s.log_prob)
            | {"top_logprobs": [entry(*a) for a in s.alternatives.items()]}
            for s in piece.scores
        ]
        return {"content": content, "refusal": None}

    def _text_scores(self, index: int, piece: Piece) -> Json:
        texts, offsets = [self._text(scored.token) for scored in piece.scores], []
        for text in texts:
            offsets.append(self._characters[index])
            self._characters[index] += len(text)
        likeliest = (
            scored.alternatives | {scored.token: scored.log_prob} for scored in piece.scores
        )
        return {
            "tokens": texts,
            "token_logprobs": [_finite(scored.log_prob) for scored in piece.scores],
            "top_logprobs": [
                {self._text(t): _finite(p) for t, p in top.items() if p is not None} or None
                for top in likeliest
            ],
            "text_offset": offsets,
        }

    def _bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes[token] if token < self.tokenizer.vocab_size else b""

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


def usage_of(choices: Sequence[Choice], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt = sum(len(choice.plan.request.tokens) for choice in choices[::n])
    completion = sum(choice.reader.tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached or 0 for c in choices[::n])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(choice.reader.thinking_tokens for choice in choices)
        },
    }


def _call(call: ToolCall) -> Json:
    arguments = call.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": text}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _finite(log_prob: float | None) -> float | None:
    if log_prob is None:
        return None
    return max(log_prob, LEAST_LOG_PROB) if math.isfinite(log_prob) else LEAST_LOG_PROB
