"""Text, conversations and pictures to tokens, and sampled tokens back to messages."""

from pathlib import Path

from k3.chat.format import FILES, ChatFormat
from k3.chat.markup import render_text, text_pieces
from k3.chat.openai import (
    message_to_openai,
    messages_from_openai,
    tool_to_openai,
    tools_from_openai,
)
from k3.chat.parser import ReplyParser
from k3.chat.renderer import Delta, Rendered, Renderer, Reply, StreamParser, TokenizerLike
from k3.chat.tokenizer import Tokenizer
from k3.chat.vocabulary import train_tokenizer

__all__ = [
    "FILES",
    "ChatFormat",
    "Delta",
    "Rendered",
    "Renderer",
    "Reply",
    "ReplyParser",
    "StreamParser",
    "Tokenizer",
    "TokenizerLike",
    "load_renderer",
    "message_to_openai",
    "messages_from_openai",
    "render_text",
    "text_pieces",
    "tool_to_openai",
    "tools_from_openai",
    "train_tokenizer",
]


def load_renderer(folder: Path | str) -> Renderer:
    return ChatFormat.load(folder)
