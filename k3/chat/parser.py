"""Sampled tokens back to a message, as they arrive, whatever they are."""

import codecs
import re
from collections.abc import Iterable
from typing import Any

from k3.chat.markup import unescape
from k3.chat.openai import json_type, read_arguments, read_json
from k3.chat.renderer import Delta, Reply
from k3.chat.tokenizer import Tokenizer
from k3.records.message import Message, ToolCall

_END = "end of message"

# The grammar of a reply: each tag, and those that may come next.
_NEXT = {
    "think": {"/think"},
    "/think": {"response"},
    "response": {"/response"},
    "/response": {"tools", "/message"},
    "tools": {"call"},
    "call": {"argument", "json", "/call"},
    "argument": {"/argument"},
    "/argument": {"argument", "/call"},
    "json": {"/json"},
    "/json": {"/call"},
    "/call": {"call", "/tools"},
    "/tools": {"/message"},
    "/message": {_END},
}
_KEYS = {"call": ["tool", "index"], "argument": ["key", "type"], "json": ["type"]}
_INSIDE_CALL = {"argument", "/argument", "json", "/json"}
_HEADER = re.compile(r'(\w*)((?: \w+="[^"]*")*)(.*)', re.DOTALL)
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')


class ReplyParser:
    """Reads the tokens that follow the prompt for a reply. It never raises.

    The last tag alone decides where text goes, so an omitted closing tag loses nothing.
    """

    def __init__(self, tokenizer: Tokenizer, thinking: bool = True) -> None:
        self._tokenizer = tokenizer
        self._tag = "think" if thinking else "response"
        self._faulty = False
        self._seen = 0
        self._thinking_tokens = None if thinking else 0

        self._unread = b""
        self._header: str | None = None  # Between [open] or [close] and its [sep].
        self._closing = False
        self._header_start = 0

        self._thinking: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []
        self._reported = (0, 0, 0)

        self._tool: str | None = None
        self._arguments: dict[str, Any] | str = {}
        self._attributes: dict[str, str] = {}
        self._value = ""

    def feed(self, tokens: Iterable[int], final: bool = False) -> Delta:
        first_reserved, token_bytes = self._tokenizer.first_reserved, self._tokenizer.token_bytes
        text: list[bytes] = []
        for token in tokens:
            if self._tag == _END:
                self._faulty = True
            elif 0 <= token < first_reserved:
                text.append(token_bytes[token])
            else:
                if text or self._unread:
                    self._read_text(b"".join(text), final=True)
                    text.clear()
                self._read_reserved(token)
            self._seen += 1
        self._read_text(b"".join(text), final=False)

        thinking, content, calls = self._reported
        self._reported = (len(self._thinking), len(self._content), len(self._calls))
        return Delta(
            "".join(self._thinking[thinking:]),
            "".join(self._content[content:]),
            tuple(self._calls[calls:]),
        )

    def reply(self) -> Reply:
        """The sum of the deltas so far: a character or a call that was cut short is left out."""
        message = Message(
            "assistant", "".join(self._content), "".join(self._thinking), tuple(self._calls)
        )
        thinking_tokens = self._seen if self._thinking_tokens is None else self._thinking_tokens
        return Reply(message, self._tag == _END and not self._faulty, thinking_tokens)

    def _expect(self, condition: bool) -> None:
        if not condition:
            self._faulty = True

    def _read_text(self, data: bytes, final: bool) -> None:
        data = self._unread + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._unread = data[used:]
        if not text:
            return
        if self._header is not None:
            self._header += text
        elif self._tag == "think":
            self._thinking.append(text)
        elif self._tag in ("response", "/think"):  # The model may forget to open the response.
            self._expect(self._tag == "response")
            self._content.append(text)
        elif self._tag in ("argument", "json"):
            self._value += text
        else:
            self._faulty = True

    def _read_reserved(self, token: int) -> None:
        ids = self._tokenizer
        if token == ids.sep and self._header is not None:
            self._read_header(self._header)
            return
        if token not in (ids.open, ids.close, ids.end_of_msg):
            self._faulty = True
            return
        if self._header is not None:
            self._faulty = True
            self._read_header(self._header)
        if token == ids.end_of_msg:
            self._enter(_END, {})
        else:
            self._header, self._closing, self._header_start = "", token == ids.close, self._seen

    def _read_header(self, header: str) -> None:
        self._header = None
        name, written, rest = _HEADER.findall(header)[0]
        tag = f"/{name}" if self._closing else name
        if tag not in _NEXT:
            self._faulty = True
            return
        pairs = _ATTRIBUTE.findall(written)
        self._expect(not rest and [key for key, _ in pairs] == _KEYS.get(tag, []))
        self._enter(tag, {key: unescape(value) for key, value in pairs})

    def _enter(self, tag: str, attributes: dict[str, str]) -> None:
        self._expect(tag in _NEXT[self._tag])
        if self._tag == "argument":
            self._end_argument()
        elif self._tag == "json":
            self._expect(self._attributes.get("type") == "object")
            self._arguments = read_arguments(self._value)
        if self._tool is not None and tag not in _INSIDE_CALL:
            self._calls.append(ToolCall(self._tool, self._arguments))
            self._tool, self._arguments = None, {}

        if tag == "call":
            self._tool, self._arguments = attributes.get("tool") or None, {}
            self._expect(self._tool is not None)
            self._expect(attributes.get("index") == str(len(self._calls) + 1))
        elif tag == "/think" and self._thinking_tokens is None:
            self._thinking_tokens = self._header_start
        self._tag, self._attributes, self._value = tag, attributes, ""

    def _end_argument(self) -> None:
        key, kind = self._attributes.get("key"), self._attributes.get("type", "string")
        if key is None or isinstance(self._arguments, str) or key in self._arguments:
            self._faulty = True
            return
        try:
            value = self._value if kind == "string" else read_json(self._value)
        except ValueError:
            value = self._value  # The tool can then tell the model what is wrong with it.
        self._expect(json_type(value) == kind)
        self._arguments[key] = value
