"""The renderer of a published model: its own chat template, exact to the token."""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from k3.chat import probe
from k3.chat.extension import extended, own_template
from k3.chat.published import GENERATION_FILE, TransformersTokenizer, declared_stops
from k3.chat.renderer import Rendered, Renderer, ResponseFormat, StreamParser
from k3.chat.replies import DeclaredParser, FormParser
from k3.errors import UserError
from k3.records.message import Message, Tool

_NONCE = f"\ufdd1{secrets.randbits(64)}."
_ANCHOR = re.compile(f"{re.escape(_NONCE)}(\\d+)\ufdee")
"""Ends a message's text while it is rendered, to show where that went. No text can foresee it."""


class TemplateRenderer(Renderer):
    """A template has no words for a required call or a `response_format`: grammars see to them."""

    tokenizer: TransformersTokenizer
    default_effort = None

    def __init__(self, tokenizer: TransformersTokenizer, stops: Sequence[int] = ()) -> None:
        """`stops` are the ids at which the model is declared to stop, beside `eos`."""
        self.tokenizer = tokenizer
        own = own_template(tokenizer)
        if not all(word in own.apply([probe.USER, probe.ANSWER]) for word in ("Quser", "Qanswer")):
            raise UserError("its chat template does not show messages whose content is text")
        known = [stop for stop in (*stops, tokenizer.eos) if 0 <= stop < tokenizer.vocab_size]
        if not (ends := probe.turn_ends(own, known)):
            raise UserError("its chat template ends a reply with no token at which to stop")
        self._ends, self.stop_ids = ends, ends.stops
        self.template = extended(own, tokenizer.decode(ends.stops[:1]))
        self._effort = probe.effort_variable(self.template)
        self._headers: dict[tuple[str | None, bool], probe.Header] = {}
        self.forms = {
            thinking: probe.reply_form(self.template, ends.stops, **self._variables(thinking))
            for thinking in (True, False)
        }
        self._declared = False
        self._choose_parser()

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        tokenizer, stops = TransformersTokenizer.load(Path(folder)), declared_stops(Path(folder))
        try:
            return cls(tokenizer, stops)
        except UserError as error:
            raise UserError(f"{folder}: {error}") from None

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        effort: str | None = None,
        thinking: bool = True,
        prompt: bool = True,
        tool_choice: str | None = None,
        response_format: ResponseFormat | None = None,
        untrained: Collection[int] = (),
    ) -> Rendered:
        tools = () if tool_choice == "none" else tools
        tokens, replies = self._tokenise(messages, tools, prompt, thinking, effort)
        mask = [False] * len(tokens)
        for turn, reply in enumerate(replies):
            mask[reply.start : reply.stop] = [turn not in untrained] * len(reply)
        return Rendered(tokens, mask, [])

    def continuation(
        self,
        reply: Message,
        messages: Sequence[Message],
        *,
        thinking: bool = True,
        tools: Sequence[Tool] = (),
    ) -> Rendered:
        """A stand-in takes the place of the reply, whose text a template may choke on or change."""
        calls = tuple(replace(call, arguments={}) for call in reply.tool_calls)
        stand_in = Message("assistant", tool_calls=calls) if calls else probe.ANSWER
        whole = [probe.USER, stand_in, *messages]
        tokens, (first, *later) = self._tokenise(whole, tools, True, thinking, None)
        mask = [any(at in turn for turn in later) for at in range(first.stop, len(tokens))]
        return Rendered(tokens[first.stop :], mask, [])

    def parser(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> StreamParser:
        if self._declared:
            prompt = self._header("user", thinking).prompt
            return DeclaredParser(self.tokenizer, self.stop_ids, prompt, tools)
        return FormParser(self.tokenizer, self.stop_ids, self.forms[thinking], tools)

    def save(self, folder: Path | str) -> None:
        """With the extended template, and every stop id where `generate` looks for them."""
        shipped = copy(self.tokenizer.original)
        shipped.chat_template = self.template.source
        shipped.save_pretrained(folder)
        path = Path(folder, GENERATION_FILE)
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        path.unlink(missing_ok=True)  # It may be a link to another model's file.
        settings["eos_token_id"] = list(self.stop_ids)
        path.write_text(json.dumps(settings, indent=2) + "\n")

    def _variables(self, thinking: bool, effort: str | None = None) -> dict[str, Any]:
        """A model that may think does as its template does by default."""
        variables: dict[str, Any] = {} if thinking else dict(probe.NO_THINKING)
        if effort is not None and thinking:
            if self._effort is None:
                raise UserError("effort: the model's chat template cannot be made to show one")
            variables[self._effort] = self.tokenizer.escape(effort)
        return variables

    def _header(self, role: str | None, thinking: bool) -> probe.Header:
        key = (role if role in ("user", "tool") else None, thinking)
        if key not in self._headers:
            self._headers[key] = probe.header(self.template, key[0], **self._variables(thinking))
        return self._headers[key]

    def _tokenise(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        prompt: bool,
        thinking: bool,
        effort: str | None,
    ) -> tuple[list[int], list[range]]:
        """The template's own rendering, and which of its tokens each reply is."""
        calls = self.forms[True].calls
        for place, message in enumerate(messages):
            if len(message.tool_calls) > 1 and calls and calls.between is None:
                raise UserError(
                    f"messages[{place}]: the model's chat template takes one call a turn"
                )
        marked = [_anchored(m, place, thinking) for place, m in enumerate(messages)]
        variables = self._variables(thinking, effort)
        text, *rest = _ANCHOR.split(self.template.apply(marked, tools, prompt, **variables))
        anchors = {}
        for number, piece in zip(rest[::2], rest[1::2], strict=True):
            anchors[int(number)] = len(text)
            text += piece
        tokens, ends = self.tokenizer.encode_markup(text)

        replies, done = [], 0
        for place, message in enumerate(messages):
            if message.role != "assistant":
                continue
            header = self._header(messages[place - 1].role if place else None, thinking)
            at = text.find(header.stable, max(done, anchors.get(place - 1, 0)))
            start = at + len(header.prompt if text.startswith(header.prompt, at) else header.stable)
            limit = min((end for end in anchors.values() if end > start), default=len(text))
            within = range(bisect_right(ends, start), bisect_right(ends, limit))
            last = self._last_token(tokens, within)
            if last is None and place == len(messages) - 1 and not prompt:
                # Some templates leave the stop to the next message, whose role it names.
                last = len(tokens)
                tokens.append(self._ends.after_calls if message.tool_calls else self.stop_ids[0])
                ends.append(len(text))
            if at < 0 or last is None:
                raise UserError(f"messages[{place}]: the model's chat template does not show it")
            replies.append(range(within.start, last + 1))
            done = ends[last]
        return tokens, replies

    def _last_token(self, tokens: Sequence[int], within: range) -> int | None:
        stop = next((at for at in within if tokens[at] in self.stop_ids), None)
        if stop is None:
            return next((at for at in reversed(within) if tokens[at] == self._ends.earlier), None)
        return stop

    def _choose_parser(self) -> None:
        """What the tokenizer declares comes first, unless probing reads more replies back."""
        probed = self._read_back()
        if self.forms[True].calls and not probed[-1]:
            self.forms = {key: replace(form, calls=None) for key, form in self.forms.items()}
            probed = self._read_back()
        if getattr(self.tokenizer.original, "response_template", None):
            self._declared = True
            self._declared = sum(self._read_back()) >= sum(probed)

    def _read_back(self) -> list[bool]:
        """For a plain reply, one with thinking and one with a call: whether it parses as itself."""
        thought = probe.THOUGHT.thinking * self.forms[True].in_thinking
        call = Message("assistant", thinking=thought, tool_calls=probe.CALLS[:1])
        verdicts = []
        for reply in (probe.ANSWER, probe.THOUGHT, call):
            tools = probe.TOOLS if reply.tool_calls else ()
            try:
                tokens, (own,) = self._tokenise([probe.USER, reply], tools, False, True, None)
            except UserError:
                verdicts.append(False)
            else:
                verdicts.append(self.parse(tokens[own.start : own.stop], tools=tools).says(reply))
        return verdicts


def _anchored(message: Message, place: int, thinking: bool) -> Message:
    if message.role == "assistant":
        return message if thinking else replace(message, thinking="")
    if message.images or not (text := message.text.rstrip()):
        return message
    # Before the trailing space, which the template may trim.
    anchored = f"{text}{_NONCE}{place}\ufdee{message.text[len(text) :]}"
    return replace(message, content=anchored)
