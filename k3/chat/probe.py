"""Finds out how a chat template writes things, by showing it conversations of known words."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from k3.chat.openai import read_json_at
from k3.chat.published import ChatTemplate
from k3.chat.replies import (
    ANY,
    TAG,
    CallForm,
    JsonCall,
    NamedJsonCall,
    PythonCall,
    ReplyForm,
    TaggedCall,
)
from k3.errors import UserError
from k3.records.message import Message, Tool, ToolCall

SYSTEM = Message("system", "Qsystem")
USER, NEXT = Message("user", "Quser"), Message("user", "Qnext")
ANSWER = Message("assistant", "Qanswer")
THOUGHT = replace(ANSWER, thinking="Qthought")
_SCHEMA = {
    "type": "object",
    "properties": {
        "qtext": {"type": "string", "description": "A word."},
        "qcount": {"type": "integer", "description": "A number."},
    },
    "required": ["qtext"],
}
TOOLS = (Tool("qfirst", "Qpurpose", _SCHEMA), Tool("qsecond", "Another.", _SCHEMA))
_ARGUMENTS = {"qcount": 4321, "qtext": "Qvalue"}
CALLS = (ToolCall("qfirst", _ARGUMENTS, "qcallid01"), ToolCall("qsecond", _ARGUMENTS, "qcallid02"))
RESULTS = (Message("tool", "Qresult"), Message("tool", "Qoutcome"))
NO_THINKING = {"enable_thinking": False, "thinking": False}


def shown(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Tool] = (),
    prompt: bool = False,
    **variables: Any,
) -> str:
    """Empty if the template refuses."""
    try:
        return template.apply(messages, tools, prompt, **variables)
    except UserError:
        return ""


def calling(count: int, calls: Sequence[ToolCall] = CALLS) -> list[Message]:
    return [USER, Message("assistant", tool_calls=tuple(calls[:count])), *RESULTS[:count]]


def with_call_habits(template: ChatTemplate) -> ChatTemplate:
    """Some templates fail on arguments that are not text, or on ids that are not short."""
    for candidate in (template, replace(template, text_arguments=True)):
        if "Qvalue" in shown(candidate, calling(1), TOOLS):
            long_id = calling(1, [replace(CALLS[0], id="call_with_a_long_id")])
            return replace(candidate, short_ids=not shown(candidate, long_id, TOOLS))
    return template


def effort_variable(template: ChatTemplate) -> str | None:
    """The variable by which it tells the three efforts apart."""
    for name in ("thinking_effort", "reasoning_effort"):
        asked: list[dict[str, Any]] = [{name: effort} for effort in ("low", "high", "max")]
        if len({shown(template, [USER], prompt=True, **each) for each in asked} - {""}) == 3:
            return name
    return None


@dataclass(frozen=True)
class TurnEnds:
    stops: tuple[int, ...]
    earlier: int
    """Ends a reply that others follow. It is no stop where it also ends the thinking."""
    after_calls: int


def turn_ends(template: ChatTemplate, declared: Sequence[int]) -> TurnEnds | None:
    """None if no token marks where a reply ends."""
    tokenizer = template.tokenizer

    def between(messages: Sequence[Message], start: str, end: str, **options: Any) -> list[int]:
        text = _after(shown(template, messages, **options), start).partition(end)[0]
        return tokenizer.encode_markup(text)[0]

    def end_of(messages: Sequence[Message]) -> list[int]:
        tail = between(messages, "Qanswer", "Qnext")
        return ([t for t in tail if t in declared] or [t for t in tail if t in tokenizer.markup])[
            :1
        ]

    if not (earlier := end_of([USER, ANSWER, NEXT])):
        return None
    inside = between([USER, THOUGHT], "Qthought", "Qanswer")
    found = [token for token in earlier + end_of([USER, ANSWER]) if token not in inside]
    stops = tuple(dict.fromkeys([*found, *declared]))
    after_calls = [t for t in between(calling(1), "Qvalue", "Qresult", tools=TOOLS) if t in stops]
    return TurnEnds(stops, earlier[0], [*after_calls, *stops][0])


@dataclass(frozen=True)
class Header:
    """What stands between the text of a message and the reply to it."""

    prompt: str
    """As a prompt has it, which may open the thinking, or close it."""
    stable: str
    """The start of that, which stands before every reply."""


def header(template: ChatTemplate, role: str | None, **variables: Any) -> Header:
    """After a message of `role`. Of other roles than `user` and `tool`, only the prompt proper."""
    before, tools = (calling(1), TOOLS) if role == "tool" else ([USER], ())

    def tail(*more: Message, prompt: bool = False) -> str:
        text = shown(template, [*before, *more], tools, prompt, **variables)
        # A result may be followed by its call's id, which is another each time.
        return _general(_after(text, before[-1].text)).rpartition(ANY)[2]

    prompt = tail(prompt=True)
    stable = _shared([prompt, *filter(None, (tail(ANSWER), tail(THOUGHT), tail(ANSWER, NEXT)))])
    cut = next((m.start() for m in TAG.finditer(prompt) if m.start() < len(stable) < m.end()), None)
    closing = 0 if role in ("user", "tool") else len(_shared([prompt, tail()]))
    return Header(prompt[closing:], stable[closing:cut])


def reply_form(template: ChatTemplate, stops: Collection[int], **variables: Any) -> ReplyForm:
    tokenizer = template.tokenizer
    spellings = (tokenizer.token_bytes[stop].decode(errors="replace") for stop in stops)
    stop = re.compile("|".join(map(re.escape, spellings)))
    prompt = header(template, "user", **variables).prompt

    def reply(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[bool, str]:
        """Whether the reply follows the whole prompt, and its text up to the stop."""
        text = _after(shown(template, messages, tools, **variables), "Quser")
        for start in (prompt, prompt.rstrip()):
            if text.startswith(start):
                return True, stop.split(text.removeprefix(start))[0]
        stable = header(template, "user", **variables).stable
        return False, stop.split(text.removeprefix(stable))[0]

    lead, _, trail = reply([USER, ANSWER])[1].partition("Qanswer")
    follows, text = reply([USER, THOUGHT])
    opener, thinks, rest = (part.strip() for part in text.partition("Qthought"))
    closer = rest.partition("Qanswer")[0].strip()
    if not (thinks and closer):
        opener = closer = ""
    elif closer in lead:  # It writes an empty thought before a reply that has none.
        lead = ""
    else:
        closer = closer.removesuffix(lead.strip()).strip()
    # A SentencePiece model starts each stretch of text with a space.
    ids, _ = tokenizer.encode_markup(f"{prompt}Qanswer")
    if not lead and b" Qanswer" in b"".join(tokenizer.token_bytes[token] for token in ids):
        lead = " "

    def calls(count: int) -> str:
        text = reply(calling(count), TOOLS)[1]
        return text.rpartition(closer)[2] if closer else text

    in_thinking = bool(closer) and follows and not opener
    return ReplyForm(in_thinking, opener, closer, lead, trail, _call_form(calls(1), calls(2)))


def _call_form(one: str, two: str) -> CallForm | None:
    if not (found := _call(one, "qfirst")):
        return None
    call, start, end = found
    between = None
    if (first := _call(two, "qfirst")) and (second := _call(two[first[2] :], "qsecond")):
        between = _general(two[first[2] :][: second[1]])
    return CallForm(_general(one[:start]), call, between, _general(one[end:]))


def _call(
    text: str, name: str
) -> tuple[JsonCall | NamedJsonCall | TaggedCall | PythonCall, int, int] | None:
    """The syntax of the call of `name` that `text` holds first, and where it starts and ends."""
    if (at := text.find(name)) < 0 or "Qvalue" not in text[at:]:
        return None
    for brace in re.finditer("{", text[: text.index("Qvalue", at)]):
        value, end = read_json_at(text, brace.start())
        if value == _ARGUMENTS and brace.start() > at:
            return NamedJsonCall(_general(text[at + len(name) : brace.start()])), at, end
        if isinstance(value, dict):
            keys = {json.dumps(item, sort_keys=True): key for key, item in value.items()}
            roles = [keys.get(json.dumps(part, sort_keys=True)) for part in (_ARGUMENTS, name)]
            if roles[0] and roles[1]:
                return JsonCall(roles[0], roles[1], "id" in value), brace.start(), end
    if found := PythonCall().read(text, at, ()):
        return PythonCall(), at, found[1]
    tagged = re.compile(f"{name}(.*?)qcount(.+?)4321(.+?)qtext(.+?)Qvalue", re.DOTALL)
    if not (match := tagged.match(text, at)):
        return None
    opening, before_json, joint, before_text = map(_general, match.groups())
    before_key = _shared([opening[::-1], joint[::-1]])[::-1]
    after_name, after_value = opening.removesuffix(before_key), joint.removesuffix(before_key)
    if not (after_value.strip() and text.startswith(after_value, match.end())):
        return None
    call = TaggedCall(after_name, before_key, before_text, before_json, after_value)
    return call, at, match.end() + len(after_value)


def _shared(texts: Sequence[str]) -> str:
    """How they all start."""
    first, last = min(texts), max(texts)
    return first[: next((at for at, c in enumerate(first) if c != last[at]), None)]


def _general(words: str) -> str:
    return re.sub(r"qfirst|qsecond|qcallid0\d", ANY, words)


def _after(text: str, word: str) -> str:
    return text.rpartition(word)[2] if word in text else ""
