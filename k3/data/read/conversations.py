"""Conversations and preference pairs, in whichever shape a file holds them."""

import json
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3.chat.markup import text_pieces
from k3.chat.openai import messages_from_openai, tools_from_openai
from k3.config.tasks import EFFORTS, Effort
from k3.data.read.files import (
    MAX_BROKEN,
    FileRecord,
    Place,
    first_of,
    plain_key,
    plain_keys,
    unpacked,
)
from k3.data.read.records import read_records
from k3.errors import UserError
from k3.records.message import Message, Tool

TURNS = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat")
PROMPT = ("instruction", "prompt", "question", "query", "problem", "input")
REPLY = ("output", "completion", "response", "answer", "solution")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response")
KEYS = frozenset({*TURNS, *PROMPT, *REPLY, *CHOSEN, *REJECTED, "system", "tools"})

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "observation": "tool",
    "ipython": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
_CONTENT = ("content", "value", "text")
_CALLS = ("function_call", "tool_call")
_PARTS = {"input_text": "text", "output_text": "text"}

Entry = dict[str, Any]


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
    """The assistant's turns, counted from 0, that have `weight: 0`."""


def read_conversations(source: str | Path, max_broken: float = MAX_BROKEN) -> list[Conversation]:
    return read_records(source, conversation_of, KEYS, max_broken)


def conversation_of(record: FileRecord) -> Conversation:
    if isinstance(request := record.nested("input"), dict) and "messages" in plain_keys(request):
        record = FileRecord(record.place, record.fields | {"input": None} | plain_keys(request))
    if record.get("images", "image", "videos", "video", "audios"):
        raise UserError("a picture must be an `image_url` part of its message, with a data: URL")
    start, rejected = _start(record), []
    if record.get(*CHOSEN) is not None or record.get(*REJECTED) is not None:
        entries, rejected = (_side(record, start, keys) for keys in (CHOSEN, REJECTED))
    elif record.get(*TURNS) is not None and start and start[-1]["role"] == "assistant":
        entries = start
    else:
        entries = start + _turns(record.get(*REPLY), "assistant")
        if record.get(*TURNS) is None and not (start and record.fields.keys() & set(REPLY)):
            raise record.lacks("`messages`, `conversations`, or prompt with a reply")
    if not entries:
        raise UserError("messages: there are none")
    system = record.text("system", "system_prompt")
    lead = [{"role": "system", "content": system}] * bool(system)
    entries, rejected = (
        e if not e or e[0]["role"] == "system" else lead + e for e in (entries, rejected)
    )
    replies = [entry for entry in entries if entry["role"] == "assistant"]
    conversation = Conversation(
        record.place,
        tuple(messages_from_openai(entries)),
        _tools(record),
        tuple(messages_from_openai(rejected, "rejected")),
        _effort(record),
        frozenset(index for index, reply in enumerate(replies) if reply.get("weight") in (0, "0")),
    )
    for messages in (conversation.messages, conversation.rejected):
        text_pieces(messages)  # Refuses what cannot be rendered, such as a result without a call.
    return conversation


def _start(record: FileRecord) -> list[Entry]:
    """The whole conversation, or else all that comes before its last reply."""
    if record.get(*TURNS) is not None:
        if not isinstance(turns := record.nested(*TURNS), list):
            raise UserError(f"messages: expected a list, got {reprlib.repr(turns)}")
        return _entries(turns)
    prompt = record.get(*PROMPT)
    if isinstance(prompt, str) and prompt is not record.get("input"):
        prompt = "\n\n".join(filter(str.strip, (prompt, record.text("input", "context"))))
    history = record.nested("history") or []
    if not isinstance(history, list) or any(
        not isinstance(p, list) or len(p) != 2 for p in history
    ):
        raise UserError("history: expected a list of [question, answer] pairs")
    earlier = [e for q, a in history for e in _turns(q, "user") + _turns(a, "assistant")]
    return earlier + _turns(prompt, "user")


def _side(record: FileRecord, start: list[Entry], keys: tuple[str, ...]) -> list[Entry]:
    turns = _turns(record.get(*keys), "assistant")
    if not turns:
        raise record.lacks(f"`{keys[0]}`")
    # Some files repeat the prompt in both sides.
    entries = turns if turns[0]["role"] in ("system", "user") else start + turns
    if not any(entry["role"] == "user" for entry in entries):
        raise record.lacks("`prompt` for the pair")
    return entries


def _turns(value: Any, role: str) -> list[Entry]:
    """Text is one turn of `role`. It may also be a message, or a list of them."""
    turns = unpacked(value)
    turns = turns if isinstance(turns, list) else [turns]
    if turns and all(
        isinstance(t, dict) and plain_keys(t).keys() & {"role", "from"} for t in turns
    ):
        return _entries(turns)
    if value is None:
        return []
    return [{"role": role, "content": str(value) if isinstance(value, int | float) else value}]


def _entries(turns: list[Any]) -> list[Entry]:
    """In OpenAI's form. ShareGPT's calls are turns of their own, and join the assistant's."""
    entries: list[Entry] = []
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict):
            raise UserError(f"messages[{index}]: expected an object, got {reprlib.repr(turn)}")
        entry = plain_keys(turn)
        role = first_of(entry, ("role", "from", "speaker"))
        role = plain_key(role.lower()) if isinstance(role, str) else role
        role, content = _ROLES.get(str(role), role), first_of(entry, _CONTENT)
        if role == "user" and all(entry.get(key) is None for key in _CONTENT):
            raise UserError(f"messages[{index}]: a user's turn has no `content`")
        if role not in _CALLS:
            entries.append(_entry(entry, role, content))
            continue
        if not entries or entries[-1]["role"] != "assistant":
            entries.append({"role": "assistant", "tool_calls": []})
        entries[-1]["tool_calls"] += _functions(content, f"messages[{index}].value")
    return entries


def _entry(entry: Entry, role: object, content: Any) -> Entry:
    if isinstance(content, list) and role != "tool":
        content = [_part(part) for part in content]
    elif isinstance(content, int | float) or (role == "tool" and _is_data(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    calls = entry.get("tool_calls") or entry.get("function_call")
    entry |= {"role": role, "content": content, "tool_calls": _functions(calls, "tool_calls")}
    entry["reasoning_content"] = first_of(entry, ("reasoning_content", "reasoning", "thinking"))
    if role == "assistant" and isinstance(content, str) and not entry["reasoning_content"]:
        thought, closed, rest = content.lstrip().partition("</think>")
        if closed and thought.startswith("<think>"):
            entry["reasoning_content"] = thought.removeprefix("<think>").strip()
            entry["content"] = rest.lstrip()
    return entry | {"function_call": None}


def _is_data(result: Any) -> bool:
    """A tool's result that was stored as JSON, not as text or as content parts."""
    if isinstance(result, list):
        kinds = ("text", "image_url", "image")
        return not (result and all(isinstance(p, dict) and p.get("type") in kinds for p in result))
    return isinstance(result, dict)


def _part(part: Any) -> Any:
    if not isinstance(part, dict):
        return {"type": "text", "text": part}
    part = plain_keys(part)
    kind = plain_key(str(part.get("type", "text")).lower())
    return part | {"type": _PARTS.get(kind, kind)}


def _functions(value: Any, key: str) -> list[Any]:
    """Calls or declarations. Only the wrapping is respelt: arguments and schemas are the user's."""
    value = unpacked(value) or []
    if not isinstance(value, list | dict):
        raise UserError(f"{key}: expected JSON, got {reprlib.repr(value)}")
    functions = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry := unpacked(entry), dict):
            entry = _respelt(entry)
            if isinstance(entry.get("function"), dict):
                entry["function"] = _respelt(entry["function"])
        functions.append(entry)
    return functions


def _respelt(entry: Entry) -> Entry:
    known = ("id", "type", "function", "name", "description", "parameters", "arguments")
    entry = {plain_key(k) if plain_key(k) in known else k: v for k, v in entry.items()}
    return entry | {"parameters": unpacked(entry["parameters"])} if "parameters" in entry else entry


def _tools(record: FileRecord) -> tuple[Tool, ...]:
    return tuple(tools_from_openai(_functions(record.get("tools", "functions"), "tools")))


def _effort(record: FileRecord) -> Effort | None:
    written = record.text("reasoning_effort", "thinking_effort", "effort").strip().lower()
    effort = next((effort for effort in EFFORTS if effort == written), None)
    if written and not effort:
        raise UserError(f"reasoning_effort: expected one of {', '.join(EFFORTS)}, got {written!r}")
    return effort
