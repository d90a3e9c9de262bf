"""A language model as the player of an episode."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from k3.language import LanguageModel
from k3.records.message import Message, Picture, Tool

Policy = Callable[[Sequence[Message], Sequence[Tool]], Message]
"""From the history and the tools that were declared at its start to the next turn."""


def speaker(model: LanguageModel) -> Policy:
    """OpenAI's API knows neither tools that are declared late nor pictures in a tool's result."""

    def speak(history: Sequence[Message], tools: Sequence[Tool]) -> Message:
        messages: list[Message] = []
        pictures: list[Picture] = []
        for message, following in zip(history, [*history[1:], None], strict=True):
            if message.role == "tool" and not isinstance(message.content, str):
                pictures += [part for part in message.content if isinstance(part, Picture)]
                messages.append(replace(message, content=message.text or "See the pictures."))
            elif not message.tools:
                messages.append(message)
            elif message.content:
                messages.append(Message("user", message.content))
            if pictures and not (following and following.role == "tool"):
                messages.append(Message("user", tuple(pictures)))
                pictures = []
        return model(messages, tools=[*tools, *(t for message in history for t in message.tools)])

    return speak
