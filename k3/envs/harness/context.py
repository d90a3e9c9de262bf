"""Ways to shorten a history. What the system and the user said always stays."""

from collections.abc import Sequence
from dataclasses import replace

from k3.records.message import Message

NOTICE = "harness"
"""The name on the harness's own messages."""
PICTURE_CHARACTERS = 2000
REMOVED = "[removed to save room]"


def size(messages: Sequence[Message]) -> int:
    return sum(
        len(message.text)
        + len(message.thinking)
        + sum(len(str(call.arguments)) for call in message.tool_calls)
        + sum(PICTURE_CHARACTERS for part in _parts(message) if not isinstance(part, str))
        for message in messages
    )


def dropped(history: Sequence[Message], keep: int) -> list[Message]:
    """Without the thinking and the tool results of all but the last `keep` turns."""
    turns = [index for index, message in enumerate(history) if message.role == "assistant"]
    cut = turns[-keep:][0]
    old = (
        replace(m, content=REMOVED) if m.role == "tool" else replace(m, thinking="")
        for m in history[:cut]
    )
    return [message for message in (*old, *history[cut:]) if not _is_request(message)]


def summarized(history: Sequence[Message], summary: str) -> list[Message]:
    kept = [m for m in history if m.role in ("system", "user") and m.name != NOTICE]
    return [*kept, Message("user", f"Your summary of the work so far:\n{summary}", name=NOTICE)]


def _is_request(message: Message) -> bool:
    return message.name == NOTICE and bool(message.tools)


def _parts(message: Message) -> tuple[object, ...]:
    return () if isinstance(message.content, str) else message.content
