"""From sampled tokens to what a client is sent: text, thinking, calls and log-probabilities."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from k3.chat import ReplyParser, Tokenizer
from k3.infer import Completion
from k3.records.message import ToolCall


@dataclass(frozen=True)
class Scored:
    token: int
    log_prob: float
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


class Reader:
    """Reads a chat's reply with `parser`, and plain text without one."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: ReplyParser | None,
        stops: Sequence[str],
        scores: bool,
        most_calls: int | None = None,
    ) -> None:
        self.tokenizer, self.parser = tokenizer, parser
        self.stops, self.scores, self.most_calls = StopStrings(stops), scores, most_calls
        self.tokens = self.calls = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._unspoken: list[Scored] = []
        """Tokens that made no text yet: a part of a character, or markup."""

    @property
    def thinking_tokens(self) -> int:
        return self.parser.reply().thinking_tokens if self.parser else 0

    def read(self, new: Completion) -> Piece:
        """Tokens beyond a stop string, or beyond the last allowed call, are not counted."""
        piece = Piece()
        for index, token in enumerate(new.tokens):
            self.tokens += 1
            text = self._feed(token, piece)
            if self.scores:
                likeliest = new.alternatives[index] if new.alternatives else {}
                self._score(Scored(token, float(new.log_probs[index]), likeliest), text, piece)
            piece.text += self.stops.feed(text) if self.stops.stops else text
            if self.stops.hit or (self.calls and self.calls == self.most_calls):
                return self._finish(piece, "stop")
        return self._finish(piece, new.finish) if new.finish != "paused" else piece

    def _feed(self, token: int, piece: Piece) -> str:
        if self.parser is None:
            if token == self.tokenizer.end_of_msg or token >= self.tokenizer.vocab_size:
                return ""
            return self._utf8.decode(self.tokenizer.token_bytes[token])
        delta = self.parser.feed([token])
        if delta.thinking:
            piece.thinking += delta.thinking
            self._unspoken.clear()
        if self.most_calls != 0:
            piece.calls += delta.tool_calls
            self.calls += len(delta.tool_calls)
        return delta.content

    def _score(self, scored: Scored, text: str, piece: Piece) -> None:
        """Of a chat, only the tokens of the answer's text are reported."""
        ordinary = scored.token < self.tokenizer.first_reserved
        if ordinary or self.parser is None:
            self._unspoken.append(scored)
        if text or self.parser is None:
            piece.scores += self._unspoken
        if text or self.parser is None or not ordinary:
            self._unspoken.clear()

    def _finish(self, piece: Piece, finish: str) -> Piece:
        if not self.stops.hit:
            piece.text += self.stops.held + self._utf8.decode(b"", final=True)
        piece.finish = "tool_calls" if self.calls and finish == "stop" else finish
        return piece
