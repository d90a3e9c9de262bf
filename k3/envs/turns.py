"""An assistant's turns, for solutions and shortcuts."""

from typing import Any

from k3.records.message import Message, ToolCall


def say(text: str, thinking: str = "") -> Message:
    return Message("assistant", text, thinking=thinking)


def call(tool: str, thinking: str = "", /, **arguments: Any) -> Message:
    return Message("assistant", thinking=thinking, tool_calls=(ToolCall(tool, arguments),))


def guesses(answer: int) -> dict[str, list[Message]]:
    """Shortcuts for an environment whose answer is a bare number."""
    return {
        "list several answers": [say(f"{answer}, {answer + 1}")],
        "offer a choice of answers": [say(f"{answer + 1} or {answer}")],
        "claim success": [say("Correct.")],
    }
