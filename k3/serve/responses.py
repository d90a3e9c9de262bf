"""OpenAI's JSON for a whole response, and for the chunks of a stream."""

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from k3.chat import Tokenizer
from k3.records.message import ToolCall
from k3.serve.choices import Choice
from k3.serve.readers import Piece

Json = dict[str, Any]
LEAST_LOG_PROB = -9999.0
"""What OpenAI reports for a token that is out of the question; JSON has no infinity."""


class Responses:
    """For one request."""

    def __init__(self, model: str, tokenizer: Tokenizer, *, chat: bool, scores: bool) -> None:
        self.tokenizer, self.chat, self.scores = tokenizer, chat, scores
        identity = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}
        self._calls: Counter[int] = Counter()
        self._characters: Counter[int] = Counter()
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
        def entry(token: int, log_prob: float) -> Json:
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
                {self._text(t): _finite(p) for t, p in top.items()} for top in likeliest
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


def _finite(log_prob: float) -> float:
    return max(log_prob, LEAST_LOG_PROB) if math.isfinite(log_prob) else LEAST_LOG_PROB
