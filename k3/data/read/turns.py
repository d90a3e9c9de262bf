"""The turns of a conversation, from any tool's way of writing them to OpenAI's."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from k3.data.read.fields import (
    FileRecord,
    as_list,
    as_text,
    blank,
    first_of,
    plain_key,
    plain_keys,
    truth,
    unpacked,
)
from k3.errors import UserError

OpenAITurn = dict[str, Any]
"""A message in OpenAI's form, and `trained`: whether it is under the loss."""

_ROLE, _CONTENT = ("role", "from", "speaker"), ("content", "value", "text", "parts")
_THINKING = ("reasoning_content", "reasoning", "thinking", "thought")
_TRAINED = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "do_train", "label", "kto_tag"),
    *("compute_loss", "calculate_loss", "has_loss", "learn"),
)
_MASKED = ("masked", "ignore", "no_loss")
_ARGUMENTS = ("arguments", "parameters", "args", "params", "input", "kwargs")
_CALL_IDS = ("call_id", "tool_use_id", "id")
_KNOWN = frozenset(
    {*_ROLE, *_CONTENT, *_THINKING, *_TRAINED, *_MASKED, "tool_calls", "function_call"}
    | {"name", "tool", "tools", "tool_call_id", "type", "id", "channel", "status"}
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(_THINKING, "thought"),
}

_TRANSCRIPTS = (  # Each is how it starts, and what stands before a turn.
    (r"\s*Human:", r"(?:\A\s*|\n\n)(Human|Assistant):"),  # hh-rlhf
    (r"\s*### Human:", r"### (Human|Assistant):"),  # Guanaco
    (r"\s*USER:", r"(?:\A\s*|\n)(USER|ASSISTANT|FUNCTION RESPONSE):"),  # Glaive
    (r"\s*<\|im_start\|>", r"<\|im_start\|>(\w+)(?:\n|\Z)"),  # ChatML
)
_EXCHANGE = (  # An object that holds a request and its reply, as Capybara's and Firefly's do.
    ("system", ("system",)),
    ("user", ("input", "human", "user", "question", "prompt")),
    ("assistant", ("output", "assistant", "gpt", "answer", "response")),
)
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("◁think▷", "◁/think▷"),
    ("[THINK]", "[/THINK]"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "function_response")
_TEMPLATE_MARKUP = re.compile(r"<\|(?:im_start|im_end|eot_id|start_header_id)\|>|\[/INST]")
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)
_CALL_MARKUP = re.compile(r"<tool_call>|<functioncall>|<function=|\[TOOL_CALLS]|<\|python_tag\|>")
_QUOTED_TAG = re.compile(r"[`'\"]</think>| </think>[ .,]")


def is_message(value: Any) -> bool:
    """It has a role that conversations have, and something to say."""
    if not isinstance(value, dict):
        return False
    keys = plain_keys(value)
    return _role(keys) in _ROLES.values() and bool(
        keys.keys() & {*_CONTENT, "tool_calls", "function_call"}
    )


def transcript(text: str) -> list[OpenAITurn]:
    """The turns of a conversation that is written out as one text; none if it is not one."""
    for start, speaker in _TRANSCRIPTS:
        if re.match(start, text) and len(pieces := re.split(speaker, text)) > 3:
            said = (piece.strip().removesuffix("<|endoftext|>").rstrip() for piece in pieces[2::2])
            said = (piece.removesuffix("<|im_end|>").rstrip() for piece in said)
            return [{"role": r, "content": c} for r, c in zip(pieces[1::2], said, strict=True)]
    return []


def read_turns(written: list[Any], record: FileRecord) -> list[OpenAITurn]:
    """A call or a thought that is a turn of its own, as in ShareGPT, joins the assistant's."""
    turns: list[OpenAITurn] = []
    only_thought = False
    for index, entry in _messages(written, record):
        place = f"messages[{index}]"
        if not isinstance(entry, dict):
            raise UserError(f"{place}: expected an object, got {reprlib.repr(entry)}")
        role, content = _role(entry), first_of(entry, _CONTENT)
        if isinstance(content, str) and (markup := _TEMPLATE_MARKUP.search(content)):
            record.doubts["a chat template's markup is read as plain text"] = markup[0]
        record.skipped.update(
            f"messages.{k}" for k, v in entry.items() if k not in _KNOWN and not blank(v)
        )
        if role == "user" and all(entry.get(key) is None for key in _CONTENT):
            raise UserError(f"{place}: a user's turn has no `content`")
        if role not in ("assistant", "call", "thought"):
            turns += _given(entry, role)
        elif turns and turns[-1]["role"] == "assistant" and (role == "call" or only_thought):
            last, reply = turns[-1], _reply(entry, role, place, record)
            thoughts = filter(None, (last["reasoning_content"], reply["reasoning_content"]))
            last["reasoning_content"] = "\n\n".join(thoughts)
            last["content"] = last["content"] or reply["content"]
            last["tool_calls"] += reply["tool_calls"]
            last["trained"] &= reply["trained"]
        else:
            turns.append(_reply(entry, role, place, record))
        only_thought = role == "thought"
    return turns


def read_tools(value: Any) -> list[Any]:
    """Only the wrapping is respelt: a schema is the user's."""

    def respelt(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        known = {name: name for name in ("type", "function", "name", "description", "parameters")}
        known["input_schema"] = "parameters"
        entry = {known.get(plain_key(key), key): part for key, part in entry.items()}
        if "parameters" in entry:
            entry["parameters"] = unpacked(entry["parameters"])
        return entry | {"function": respelt(entry["function"])} if "function" in entry else entry

    def declared(entry: Any) -> list[Any]:  # Gemini's tool holds several functions.
        inner = plain_keys(entry).get("function_declarations") if isinstance(entry, dict) else None
        return as_list(inner) or [entry]

    return [respelt(one) for entry in _listed(value, "tools") for one in declared(entry)]


def _messages(written: list[Any], record: FileRecord) -> Iterator[tuple[int, Any]]:
    """Each with a role and plain keys, and its place in the list."""
    if written and len(written) % 2 == 0 and all(isinstance(entry, str) for entry in written):
        record.doubts["texts without roles are read as the user's and the assistant's in turn"] = ""
        roles = ("user", "assistant")
        written = [{"role": roles[i % 2], "content": text} for i, text in enumerate(written)]
    for index, entry in enumerate(written):
        if not isinstance(entry, dict):
            yield index, entry
        elif first_of(entry := plain_keys(entry), _ROLE) is None:
            yield from ((index, message) for message in _without_role(entry, record))
        else:
            yield (
                index,
                entry | {"role": "thought"} if entry.get("channel") == "analysis" else entry,
            )


def _without_role(entry: OpenAITurn, record: FileRecord) -> list[OpenAITurn]:
    """An item of OpenAI's Responses API, a message of LangChain's, or a whole exchange."""
    marks = {key: entry[key] for key in (*_TRAINED, *_MASKED) if key in entry}
    match entry.get("type"):
        case "function_call":
            return [marks | {"role": "function_call", "content": entry}]
        case "function_call_output":
            result = {"content": entry.get("output"), "tool_call_id": entry.get("call_id")}
            return [{"role": "tool", **result}]
        case "reasoning":
            parts = map(_part, as_list(first_of(entry, ("content", "text", "summary"))))
            text = "\n\n".join(as_text(part.get("text"), "reasoning") for part in parts)
            return [marks | {"role": "thought", "content": text}]
        case str(kind) if kind in _ROLES:
            return [entry | {"role": kind}]
    keys = {role: next((k for k in names if k in entry), "") for role, names in _EXCHANGE}
    if not (keys["user"] and keys["assistant"]):
        return [entry]
    rest = {key: value for key, value in entry.items() if key not in keys.values()}
    said = ((role, entry[key]) for role, key in keys.items() if not blank(entry.get(key)))
    return [(rest if r == "assistant" else {}) | {"role": r, "content": text} for r, text in said]


def _role(entry: OpenAITurn) -> Any:
    role = first_of(entry, _ROLE)
    return _ROLES.get(plain_key(role.lower()), role) if isinstance(role, str) else role


def _given(entry: OpenAITurn, role: Any) -> list[OpenAITurn]:
    """A turn that the model does not write. Tools' results may stand in a user's."""
    content = first_of(entry, _CONTENT)
    if role == "tool" and content is None:  # An empty list is a result too.
        content = entry.get("content")
    turn = entry | {"role": role, "trained": False}
    if isinstance(content, int | float) or (role == "tool" and _is_data(content)):
        return [turn | {"content": json_text(content)}]
    if isinstance(content, list):
        parts = [_part(part) for part in content]
        results = [
            {
                "role": "tool",
                "name": part.get("name"),
                "content": part.get("content"),
                "tool_call_id": part.get("tool_use_id"),
            }
            for part in parts
            if part["type"] == "tool_result"
        ]
        rest = [part for part in parts if part["type"] != "tool_result"]
        said = [turn | {"content": _simplest(rest)}] if rest else []
        return [given for result in results for given in _given(result, "tool")] + said
    if isinstance(content, str) and role in ("tool", "user"):
        text, blocks = _tagged(content, "tool_response")
        if blocks and not text:
            return [turn | _result(block) for block in blocks]
    return [turn | {"content": content}]


def _result(text: str) -> OpenAITurn:
    """Hermes wraps a result as `{"name": …, "content": …}`."""
    data = unpacked(text)
    if isinstance(data, dict) and data.keys() == {"name", "content"}:
        return {"role": "tool", "name": data["name"], "content": json_text(data["content"])}
    return {"role": "tool", "content": text}


def _reply(entry: OpenAITurn, role: str, place: str, record: FileRecord) -> OpenAITurn:
    content, thoughts = first_of(entry, _CONTENT), [as_text(first_of(entry, _THINKING), place)]
    calls = _listed(first_of(entry, ("tool_calls", "function_call")), f"{place}.tool_calls")
    if role == "thought":
        content, thoughts = None, [as_text(content, place)]
    elif isinstance(content, list) and role != "call" and not all(map(_is_part, content)):
        content = json_text(content)
    elif isinstance(content, list) and role != "call":
        parts = [_part(part) for part in content]
        thoughts += [as_text(p["text"], place) for p in parts if p["type"] == "thinking"]
        calls += [part for part in parts if part["type"] == "tool_call"]
        content = _simplest([p for p in parts if p["type"] not in ("thinking", "tool_call")])
    if isinstance(content, str):
        thought, content = _thinking_of(content, record)
        thoughts += [thought] * (thought not in thoughts)
        content, written = _calls_in(content, record)
        calls += written
    if role == "call" and not blank(content):
        content, calls = None, calls + _listed(content, f"{place}.value")
    return entry | {
        "role": "assistant",
        "content": json_text(content) if isinstance(content, int | float | dict) else content,
        "reasoning_content": "\n\n".join(filter(None, thoughts)),
        "tool_calls": [_call(call, place) for call in calls],
        "function_call": None,
        "trained": _trained(entry, record),
    }


def _trained(entry: OpenAITurn, record: FileRecord) -> bool:
    marks = {key: entry[key] for key in _TRAINED if not blank(entry.get(key))}
    for key, value in marks.items():
        if truth(value) is None:
            record.doubts[f"a turn's `{key}` is not 0 or 1, and counts as 1"] = reprlib.repr(value)
    masked = any(truth(entry.get(key)) for key in _MASKED)
    return not masked and False not in map(truth, marks.values())


def _thinking_of(text: str, record: FileRecord) -> tuple[str, str]:
    """The opening tag is often the template's, and so is missing from the text."""
    start = text.lstrip()
    opening, closing = next(
        (t for t in _THINKING_TAGS if start.startswith(t[0])), _THINKING_TAGS[0]
    )
    thought, closed, rest = start.partition(closing)
    opened = thought.startswith(opening)
    if closed and (opened or not (opening in thought or _QUOTED_TAG.search(text))):
        if (rest := rest.lstrip()).startswith("<|begin_of_solution|>"):  # OpenThoughts'.
            rest = re.sub(r"<\|(begin|end)_of_solution\|>", "", rest).strip()
        return thought.removeprefix(opening).strip(), rest
    if opened:
        record.doubts[f"a {opening} is never closed, and is trained on as text"] = reprlib.repr(
            text
        )
    return "", text


def _calls_in(text: str, record: FileRecord) -> tuple[str, list[Any]]:
    """Hermes' and Glaive's calls, and the text around them."""
    rest, blocks = _tagged(text, "tool_call")
    if not blocks:
        rest, *blocks = (piece.strip() for piece in text.split("<functioncall>"))
    calls = [
        {"name": call[1], "arguments": call[2].replace("\\'", "'")}
        if (call := _GLAIVE_CALL.fullmatch(block))
        else unpacked(block)
        for block in blocks
    ]
    if calls and all(isinstance(call, dict) for call in calls):
        return rest, calls
    if markup := _CALL_MARKUP.search(text):
        record.doubts["what looks like a tool call is trained on as plain text"] = markup[0]
    return text, []


def _tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """What stands outside `<tag>…</tag>`, and what stands inside each."""
    first, *pieces = text.split(f"<{tag}>")
    blocks = [piece.partition(f"</{tag}>") for piece in pieces]
    outside = (part.strip() for part in (first, *(after for _, _, after in blocks)))
    return "\n".join(filter(None, outside)), [inside.strip() for inside, _, _ in blocks]


def _call(written: Any, place: str) -> Any:
    if not isinstance(written, dict):
        return written
    call = plain_keys(written)
    inner = unpacked(first_of(call, ("function", "tool_call")))
    function = plain_keys(inner) if isinstance(inner, dict) else call
    names = ("name", "tool_name", "tool", "function")
    arguments = unpacked(first_of(function, _ARGUMENTS) or first_of(call, _ARGUMENTS))
    known = (*names, *_ARGUMENTS, *_CALL_IDS, "type", "index", "status")
    if blank(arguments) and (other := [k for k in function if k not in known and function[k]]):
        raise UserError(f"{place}: a call has `{other[0]}` and no `arguments`")
    json_text(arguments)  # Refuses what JSON cannot hold.
    function = {"name": first_of(function, names), "arguments": arguments}
    return {"id": as_text(first_of(call, _CALL_IDS), place), "function": function}


def _listed(value: Any, key: str) -> list[Any]:
    value = unpacked(value) or []
    if not isinstance(value, list | dict):
        raise UserError(f"{key}: expected JSON, got {reprlib.repr(value)}")
    return [unpacked(entry) for entry in (value if isinstance(value, list) else [value])]


def _part(item: Any) -> OpenAITurn:
    if not isinstance(item, dict):
        return {"type": "text", "text": item}
    part = plain_keys(item)
    # Gemini and Bedrock name a part's kind by its only key.
    kind = next((k for k in (*_CALL_PARTS, *_RESULT_PARTS) if isinstance(part.get(k), dict)), "")
    part = plain_keys(part[kind]) if kind else part
    untyped = "thinking" if part.get("thought") is True else "text"
    kind = kind or plain_key(str(part.get("type", untyped)).lower())
    text = next((part[key] for key in (*_CONTENT, *_THINKING) if part.get(key) is not None), None)
    if kind in _TEXT_PARTS:
        return {"type": "text", "text": text}
    if kind in _RESULT_PARTS:
        return part | {"type": "tool_result", "content": part.get("content", part.get("response"))}
    if kind in _THINKING:
        return {"type": "thinking", "text": text}
    if kind in _CALL_PARTS:
        call = unpacked(text)
        return (call if isinstance(call, dict) else part) | {"type": "tool_call"}
    return part | {"type": kind}


def _is_part(item: Any) -> bool:
    """Or else a reply's list is the data that was asked for, such as `[{"text": …, "tag": …}]`."""
    if not isinstance(item, dict):
        return isinstance(item, str)
    if "type" in (keys := plain_keys(item)):
        kinds = (*_TEXT_PARTS, *_CALL_PARTS, *_THINKING, "image", "image_url")
        return _part(item)["type"] in (*kinds, "refusal", "redacted_thinking")
    return keys.keys() <= {"text", "thought", "thought_signature", *_CALL_PARTS}


def _simplest(parts: list[OpenAITurn]) -> Any:
    lone = len(parts) == 1 and parts[0]["type"] == "text" and isinstance(parts[0]["text"], str)
    return parts[0]["text"] if lone else parts or None


def _is_data(result: Any) -> bool:
    """A tool's result that was stored as JSON, not as text or as content parts."""
    if isinstance(result, list):
        kinds = ("text", "image_url", "image")
        return not result or not all(
            isinstance(p, dict) and (p.get("type") in kinds or _part(p)["type"] == "tool_result")
            for p in result
        )
    return isinstance(result, dict)


def json_text(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        raise UserError(f"{reprlib.repr(value)} cannot be written as JSON") from None
