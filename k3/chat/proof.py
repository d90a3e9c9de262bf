"""Proves by a round trip, before any training, that a renderer can carry what a recipe needs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from k3.chat.renderer import Renderer
from k3.errors import UserError
from k3.records.message import Message, Tool, ToolCall

_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "days": {"type": "integer", "description": "How far ahead."},
    },
    "required": ["city"],
}
_TOOL = Tool("get_weather", "Gives the forecast.", _SCHEMA)
_TALK = (
    Message("system", "Answer briefly."),
    Message("user", "What is 2 + 2?"),
    Message("assistant", "It is 4.\n\nAsk me more, s'il vous plaît."),
    Message("user", "And twice that?"),
    Message("assistant", "8"),
)
_CALL = ToolCall(_TOOL.name, {"city": "São Paulo", "days": 2}, "a1b2c3d4e")
_WORK = (
    Message("user", "Will it rain?"),
    Message("assistant", tool_calls=(_CALL,)),
    Message("tool", "Dry until Monday."),
    Message("assistant", tool_calls=(ToolCall(_TOOL.name, {"city": "Lima"}, "f5g6h7i8j"),)),
    Message("tool", "Drizzle."),
    Message("assistant", "Only in Lima."),
    Message("user", "Thanks."),
    Message("assistant", "Gladly."),
)


def prove(
    chat: Renderer, *, tools: bool = False, thinking: bool = False, efforts: Sequence[str] = ()
) -> None:
    """Raises a `UserError` that names what fails. Ask only for what will be trained."""
    for stop in chat.stop_ids:
        spelt = chat.decode([stop])
        plain, quoting = (chat.render([Message("user", f"a {t} b")]).tokens for t in ("x", spelt))
        if chat.tokenizer.is_special(stop) and quoting.count(stop) != plain.count(stop):
            raise UserError(f"the model's tokenizer makes the token {spelt} out of plain text")
    prompts = {tuple(chat.render(_TALK[:2], effort=effort).tokens) for effort in efforts}
    if len(prompts) < len(set(efforts)):
        raise UserError(f"the model's chat template shows no difference between {list(efforts)}")
    must_think = chat.parse(chat.encode("Well")).thinking_tokens > 0
    thought = "Let me see." * (thinking or must_think)
    _round_trip(chat, _TALK, (), thought, "thinking" if thinking else "a conversation")
    if tools:
        _round_trip(chat, _WORK, [_TOOL], thought, "tool calls")


def _round_trip(
    chat: Renderer, script: Sequence[Message], tools: Sequence[Tool], thought: str, what: str
) -> None:
    messages = [replace(m, thinking=thought) if m.role == "assistant" else m for m in script]
    replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
    try:
        for turn, place in enumerate(replies):
            said = messages[: place + 1]
            shown = chat.render(said, tools=tools, prompt=False, untrained=range(turn))
            sampled = list(compress(shown.tokens, shown.mask))
            read, meant = chat.parse(sampled, tools=tools), said[-1]
            # Some templates write nothing beside a call, not even the thinking.
            if not (read.says(meant) or (meant.tool_calls and read.says(script[place]))):
                raise UserError(f"the reply {chat.decode(sampled)!r} does not read back as itself")
            if answer := messages[place + 1 : place + 2]:
                joint = chat.continuation(said[-1], answer, tools=tools).tokens
                # Some templates move the system's text to the last message; an episode cannot.
                history = [message for message in said if message.role != "system"]
                whole = chat.render([*history, *answer], tools=tools).tokens
                text = chat.decode(joint)
                if answer[0].text not in text or whole[-len(joint) :] != joint:
                    raise UserError(f"a reply is followed by {text!r}, unlike in a whole rendering")
    except UserError as error:
        raise UserError(f"the model's chat template cannot carry {what}: {error}") from None
