"""Text, conversations and pictures to tokens, and sampled tokens back to messages."""

from k3.chat.format import FILES, ChatFormat, Rendered
from k3.chat.markup import render_text, text_pieces
from k3.chat.openai import (
    message_to_openai,
    messages_from_openai,
    tool_to_openai,
    tools_from_openai,
)
from k3.chat.parser import Delta, Reply, ReplyParser
from k3.chat.tokenizer import Tokenizer
from k3.chat.vocabulary import train_tokenizer

__all__ = [
    "FILES",
    "ChatFormat",
    "Delta",
    "Rendered",
    "Reply",
    "ReplyParser",
    "Tokenizer",
    "message_to_openai",
    "messages_from_openai",
    "render_text",
    "text_pieces",
    "tool_to_openai",
    "tools_from_openai",
    "train_tokenizer",
]
