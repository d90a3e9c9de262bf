"""Text, conversations and images to tokens, and sampled tokens back to messages."""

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
from k3.chat.proof import prove
from k3.chat.renderer import Delta, Rendered, Renderer, Reply, StreamParser, TokenizerLike
from k3.chat.template import TemplateRenderer
from k3.chat.tokenizer import RANKS_FILE, TOKENIZER_FILE, TRANSFORMERS_FILE, Reserved, Tokenizer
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
    "TemplateRenderer",
    "Tokenizer",
    "TokenizerLike",
    "load_renderer",
    "message_to_openai",
    "messages_from_openai",
    "prove",
    "render_text",
    "text_pieces",
    "tool_to_openai",
    "tools_from_openai",
    "train_tokenizer",
]


def load_renderer(folder: Path | str) -> Renderer:
    """K3's format for a folder with K3's reserved tokens, and else the model's own template."""
    vocabulary, end = Path(folder, TOKENIZER_FILE), f'"{Reserved.END_OF_MSG.spelling}"'.encode()
    if vocabulary.is_file():
        published = end not in vocabulary.read_bytes()
    else:
        published = (
            Path(folder, TRANSFORMERS_FILE).is_file() and not Path(folder, RANKS_FILE).exists()
        )
    return TemplateRenderer.load(folder) if published else ChatFormat.load(folder)
