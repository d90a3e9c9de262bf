"""Conversations, preference pairs and prompts, in whichever shape a file holds them."""

import re
import reprlib
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from k3.chat.markup import text_pieces
from k3.chat.openai import messages_from_openai, tools_from_openai
from k3.config.data import Columns
from k3.config.tasks import EFFORTS, Effort
from k3.data.read.choices import choices_of
from k3.data.read.fields import (
    CALLS,
    CHOSEN,
    CONTEXT,
    EFFORT,
    LABEL,
    PROMPT,
    REASONING,
    REJECTED,
    REPLY,
    SYSTEM,
    TOOLS,
    TURNS,
    FileRecord,
    Place,
    as_text,
    plain_keys,
    truth,
    unpacked,
)
from k3.data.read.files import MAX_BROKEN
from k3.data.read.records import read_records
from k3.data.read.turns import OpenAITurn, is_message, json_text, read_tools, read_turns, transcript
from k3.errors import UserError
from k3.records.message import Message, Tool

KEYS = frozenset({*TURNS, *PROMPT, *REPLY, *CHOSEN, *REJECTED, "system", "tools"})

_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}
_PRINTED_MESSAGES = re.compile(r"\s*\[\s*\{'(role|content|from|value)':")


@dataclass(frozen=True)
class Conversation:
    place: Place
    messages: tuple[Message, ...]
    """Of a preference pair: the prompt and the chosen reply."""
    tools: tuple[Tool, ...] = ()
    rejected: tuple[Message, ...] = ()
    """Of a preference pair: the prompt and the rejected reply."""
    effort: Effort | None = None
    untrained: frozenset[int] = frozenset()
    """The assistant's turns, counted from 0, that are context or are marked as bad."""
    prompt: tuple[Message, ...] = ()
    """Of a preference pair: the messages with which both sides start."""
    undesirable: bool = False
    """The record is labelled as a bad example, as in KTO's files."""


def read_conversations(
    source: str | Path, max_broken: float = MAX_BROKEN, columns: Columns | None = None
) -> list[Conversation]:
    return read_records(source, conversation_of, KEYS, max_broken, columns)


def read_pairs(source: str | Path, columns: Columns | None = None) -> list[Conversation]:
    def pair_of(record: FileRecord) -> Conversation:
        if not (conversation := conversation_of(record)).rejected:
            raise UserError("a preference pair needs `chosen` and `rejected`")
        return conversation

    return read_records(source, pair_of, KEYS, columns=columns)


def conversation_of(record: FileRecord) -> Conversation:
    record = _unwrapped(record)
    if record.key("images", "image", "videos", "video", "audios"):
        raise UserError("an image must be an `image_url` part of its message, with a data: URL")
    turns, rejected, shared = _pair(record) if record.key(*CHOSEN, *REJECTED) else _single(record)
    undesirable = not rejected and _labelled_as_bad(record)
    trained = [
        turn["trained"] and index >= shared and not undesirable
        for index, turn in enumerate(turns)
        if turn["role"] == "assistant"
    ]
    messages = checked_messages(turns, record)
    return Conversation(
        record.place,
        messages,
        tools_of(record),
        checked_messages(rejected, record, "rejected"),
        _effort(record),
        frozenset(index for index, flag in enumerate(trained) if not flag),
        messages[:shared] if rejected else (),
        undesirable=undesirable,
    )


def checked_messages(
    turns: list[OpenAITurn], record: FileRecord, name: str = "messages"
) -> tuple[Message, ...]:
    messages = tuple(messages_from_openai(turns, name))
    text_pieces(messages)  # Refuses what cannot be rendered, such as a result without a call.
    record.holds(text for message in messages for text in (message.text, message.thinking))
    return messages


def tools_of(record: FileRecord) -> tuple[Tool, ...]:
    return tuple(tools_from_openai(read_tools(record.get(*TOOLS))))


def prompt_turns(record: FileRecord, names: tuple[str, ...]) -> list[OpenAITurn]:
    """All that comes before a reply: `history`, and the prompt under one of `names`."""
    written = record.value(record.key("history") or "")
    is_prose = isinstance(written, str) and not written.lstrip().startswith("[")  # A patient's.
    history = [] if is_prose else record.nested("history") or []
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        roles = ("user", "assistant")
        history = [{"role": roles[i], "content": pair[i]} for pair in history for i in (0, 1)]
    elif not (isinstance(history, list) and all(map(is_message, history))):
        raise UserError("history: expected messages, or a list of [question, answer] pairs")
    key, prompt = record.key(*names), record.get(*names)
    if not (asked := _messages_in(prompt, record)) and isinstance(prompt, str):
        asked = transcript(prompt)
        # Only a transcript that stops where the reply begins is one; another is the user's text.
        asked = asked[:-1] if asked and not asked[-1]["content"] else []
    if key and not asked:
        text = prompt if isinstance(prompt, list) else statement(record, key, as_text(prompt, key))
        asked = [{"role": "user", "content": text}]
    return read_turns(history + asked, record)


def statement(record: FileRecord, key: str, asked: str) -> str:
    """The whole of what is asked. An instruction leads, and a question follows its context."""
    instruction = asked if key == "instruction" else record.optional("instruction")
    question = record.optional("question", "problem", "query") if key == "instruction" else asked
    more = "" if key == "input" else _input(record)
    parts = (instruction, record.optional(*CONTEXT), question, more)
    # A `prompt` may hold the other columns already, as a filled-in template does.
    new = (p for p in parts if p is asked or not (key == "prompt" and p.strip() in asked))
    return "\n\n".join(dict.fromkeys(filter(str.strip, new)))


def _input(record: FileRecord) -> str:
    """Alpaca's: what an instruction is about, which may be data."""
    if isinstance(record.value(record.key("input") or ""), list | dict):
        return json_text(record.get("input"))
    text = record.optional("input")
    return "" if text.strip().lower() in ("<noinput>", "<no input>") else text


def with_system(turns: list[OpenAITurn], record: FileRecord) -> list[OpenAITurn]:
    if not turns or turns[0]["role"] == "system" or not (system := record.optional(*SYSTEM)):
        return turns
    return [{"role": "system", "content": system.removeprefix("SYSTEM: ")}, *turns]


def whole_turns(record: FileRecord) -> list[OpenAITurn]:
    """Those of a field that holds the conversation itself; none if there is no such field."""
    if (written := record.nested(*TURNS)) is None:
        return []
    turns = transcript(written) if isinstance(written, str) else written
    if not (turns and isinstance(turns, list)):
        raise UserError(f"messages: expected a list, got {reprlib.repr(written)}")
    return read_turns(turns, record)


def _unwrapped(record: FileRecord) -> FileRecord:
    """Gemini's turns are `contents`; OpenAI's preference files keep a request under `input`."""
    contents = unpacked(record.fields.get("contents"))
    if isinstance(contents, list) and any(map(is_message, contents)) and not record.key(*TURNS):
        return record.with_columns({"contents": "messages", **record.columns})
    request = unpacked(record.fields.get("input"))
    if not isinstance(request, dict) or "messages" not in plain_keys(request):
        return record
    record.used.add("input")
    return replace(record, fields=record.fields | {"input": None} | plain_keys(request))


def _labelled_as_bad(record: FileRecord) -> bool:
    flags = {key: truth(record.value(key)) for name in LABEL if (key := record.key(name))}
    record.used.update(k.partition(".")[0] for k, flag in flags.items() if flag is not None)
    for key in (key for key, flag in flags.items() if flag is False):
        doubt = "labelled as a bad example, and not trained on"
        record.doubts[doubt] = f"`{key}`; if that means something else, give it the role `ignore`"
    return False in flags.values()


def _single(record: FileRecord) -> tuple[list[OpenAITurn], list[OpenAITurn], int]:
    """Its turns, no rejected ones, and how many are only context."""
    start, context = whole_turns(record), 0
    if not start and not record.key(*PROMPT):
        start = read_turns(transcript(record.optional("text")), record)
    if start and (start[-1]["role"] == "assistant" or not record.key(*REPLY)):
        turns = with_system(start, record)
    else:
        # LLaMA-Factory trains on the replies in `history`; those within a prompt are context.
        is_history = not start and record.key("history")
        start = with_system(start or prompt_turns(record, PROMPT), record)
        calls = _calls(record)
        if not start or not (calls or record.fields.keys() & set(REPLY) or record.key(*REPLY)):
            raise record.lacks("`messages`, `conversations`, or prompt with a reply")
        turns = with_system(_continued(start, record, REPLY), record)
        if calls:
            turns = _with_calls(turns, calls, record)
        elif len(turns) == len(start) + 1:
            _add_choices(turns[-2], turns[-1], record)
        context = 0 if is_history else _shared(turns, start)
    last = turns[-1]
    is_switch = truth(record.value(record.key(*REASONING) or "")) is not None  # `reasoning: off`
    if last["role"] == "assistant" and not last["reasoning_content"] and not is_switch:
        thought = record.optional(*REASONING).strip()
        last["reasoning_content"] = thought.removeprefix("<think>").removesuffix("</think>").strip()
    return turns, [], context


def _calls(record: FileRecord) -> Any:
    """A reply's calls, in a column of their own. xLAM's is `answers`."""
    xlam = record.key(*TOOLS) and not record.key(*REPLY)
    names = (*CALLS, "answers") if xlam else CALLS
    written = unpacked(record.value(record.key(*names) or ""))
    return record.get(*names) if isinstance(written, list | dict) else None  # Not a count.


def _with_calls(turns: list[OpenAITurn], calls: Any, record: FileRecord) -> list[OpenAITurn]:
    [reply] = read_turns([{"role": "assistant", "tool_calls": calls}], record)
    if turns[-1]["role"] != "assistant":
        return [*turns, reply]
    return [*turns[:-1], turns[-1] | {"tool_calls": turns[-1]["tool_calls"] or reply["tool_calls"]}]


def _add_choices(asked: OpenAITurn, reply: OpenAITurn, record: FileRecord) -> None:
    """An index means nothing to the model, which is shown letters."""
    if not isinstance(asked["content"], str) or not (choices := choices_of(record)):
        return
    asked["content"] = choices.after(asked["content"])
    if isinstance(written := reply["content"], str) and written.isdecimal():
        reply["content"] = choices.letter([written], isinstance(record.get(*REPLY), int))


def _pair(record: FileRecord) -> tuple[list[OpenAITurn], list[OpenAITurn], int]:
    """The chosen turns, the rejected ones, and how many they share."""
    sides = []
    if record.key(*CHOSEN):
        start = whole_turns(record) or prompt_turns(record, PROMPT)
        # Beside the two sides, `messages` may hold one of them again.
        if start and start[-1]["role"] == "assistant" and _is_a_side(start[-1], record):
            start = start[:-1]
    else:  # ms-swift's form: the record's own reply is the chosen one.
        if not record.key(*TURNS, *REPLY) or (own := _single(record)[0])[-1]["role"] != "assistant":
            raise record.lacks("`chosen`")
        sides, start = [own], own[:-1]
    for names in (CHOSEN, REJECTED)[len(sides) :]:
        if not record.key(*names):
            raise record.lacks(f"`{names[0]}`")
        sides.append(with_system(_continued(start, record, names), record))
        if not any(turn["role"] == "user" for turn in sides[-1]):
            raise record.lacks("`prompt` for the pair")
    chosen, rejected = sides
    return chosen, rejected, _shared(chosen[:-1], rejected[:-1])


def _is_a_side(reply: OpenAITurn, record: FileRecord) -> bool:
    sides = (_continued([], record, names) for names in (CHOSEN, REJECTED))
    return any(_shared(side[-1:], [reply]) for side in sides)


def _continued(
    start: list[OpenAITurn], record: FileRecord, names: tuple[str, ...]
) -> list[OpenAITurn]:
    """`start` and the reply under `names`, which may repeat all that came before it."""
    if (reply := record.get(*names)) is None:
        return start
    turns = read_turns(_messages_in(reply, record), record)
    if turns and turns[0]["role"] not in ("system", "user"):
        return start + turns
    # A text that spells another conversation is what was asked for, such as a dialogue in JSON.
    may_be_text = isinstance(reply, str) and (names is REPLY or not turns)
    if not turns and isinstance(reply, str):
        turns = read_turns(transcript(reply), record)
    repeats = set(_requests(start)[-1:]) <= set(_requests(turns))
    if turns and (repeats or not may_be_text):
        if not repeats and start[-1]["role"] == "assistant":
            return start + turns
        if not repeats:
            doubt = f"`{record.key(*names)}` has a prompt of its own, which replaces the record's"
            record.doubts[doubt] = ""
        lacks_system = start and start[0]["role"] == "system" != turns[0]["role"]
        return start[:1] + turns if lacks_system else turns
    if isinstance(reply, list) and len(reply) > 1 and all(isinstance(r, str) for r in reply):
        raise UserError(f"{record.key(*names)}: expected one reply, got a list of {len(reply)}")
    return start + read_turns([{"role": "assistant", "content": reply}], record)


def _messages_in(value: Any, record: FileRecord) -> list[Any]:
    """The messages that a value is or spells. Other text, JSON too, is only text."""
    found = unpacked(value)
    if isinstance(found, str) and _PRINTED_MESSAGES.match(found):
        raise UserError(f"{reprlib.repr(found)} is a printed Python list that cannot be read back")
    if isinstance(found, dict) and (record.separator or not isinstance(value, str)):
        found = [found]
    if not isinstance(found, list) or not found:
        return []
    if len(found) == 1 and isinstance(found[0], list):  # BFCL's one round.
        return found[0] if all(map(is_message, found[0])) else []
    # In a real list, one with an unknown role is a mistake to name, and not content.
    real = isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in found)
    return found if real or all(map(is_message, found)) else []


def _requests(turns: list[OpenAITurn]) -> list[str]:
    return [str(turn["content"]).strip() for turn in turns if turn["role"] == "user"]


def _shared(one: list[OpenAITurn], other: list[OpenAITurn]) -> int:
    def same(pair: tuple[OpenAITurn, OpenAITurn]) -> bool:
        keys = ("role", "content", "reasoning_content", "tool_calls")
        return all((pair[0].get(key) or None) == (pair[1].get(key) or None) for key in keys)

    return len(list(takewhile(same, zip(one, other, strict=False))))


def _effort(record: FileRecord) -> Effort | None:
    written = record.optional(*EFFORT).strip().lower()
    effort = next((effort for effort in EFFORTS if effort == _EFFORTS.get(written, written)), None)
    if not effort and written not in ("", "none"):
        raise UserError(f"reasoning_effort: expected one of {', '.join(EFFORTS)}, got {written!r}")
    return effort
