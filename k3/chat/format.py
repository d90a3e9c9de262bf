"""K3's renderer: a model's tokenizer, and the wording of its options."""

import json
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Self, get_args

from k3.chat.images import token_count
from k3.chat.jinja import TEMPLATE_FILE, chat_template
from k3.chat.markup import Bodies, Span, conversation, image_pieces
from k3.chat.parser import ReplyParser
from k3.chat.renderer import Rendered, Renderer, ResponseFormat
from k3.chat.tokenizer import TOKENIZER_FILE, TRANSFORMERS_FILE, Reserved, Tokenizer
from k3.errors import UserError
from k3.records.message import Image, Message, Tool

SETTINGS_FILE = "chat_format.json"
FILES = (TOKENIZER_FILE, TRANSFORMERS_FILE, SETTINGS_FILE, TEMPLATE_FILE)

_VERSION = 1
_CACHED_CHARACTERS = 1 << 20


class ChatFormat(Renderer):
    tokenizer: Tokenizer
    default_effort = "max"

    def __init__(self, tokenizer: Tokenizer, bodies: Bodies = "official") -> None:
        self.tokenizer, self.stop_ids = tokenizer, (tokenizer.end_of_msg,)
        self.bodies: Bodies = bodies
        self._cache: dict[str | Reserved, list[int]] = {}
        self._cached_characters = 0

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Tool] = (),
        effort: str | None = "max",
        thinking: bool = True,
        prompt: bool = True,
        tool_choice: str | None = None,
        response_format: ResponseFormat | None = None,
        untrained: Collection[int] = (),
    ) -> Rendered:
        spans = conversation(
            messages,
            bodies=self.bodies,
            tools=tools,
            effort=effort,
            thinking=thinking,
            prompt=prompt,
            tool_choice=tool_choice,
            response_format=response_format,
        )
        turns = count()
        return self._tokenise(
            Span(pieces, sampled and next(turns) not in untrained) for pieces, sampled in spans
        )

    def continuation(
        self,
        reply: Message,
        messages: Sequence[Message],
        *,
        thinking: bool = True,
        tools: Sequence[Tool] = (),
    ) -> Rendered:
        return self._tokenise(
            conversation(messages, bodies=self.bodies, effort=None, thinking=thinking, after=reply)
        )

    def image(self, image: Image) -> list[int]:
        return self._tokenise([Span(image_pieces(image))]).tokens

    picture = image  # Its name in the first release.

    def parser(self, thinking: bool = True, tools: Sequence[Tool] = ()) -> ReplyParser:
        return ReplyParser(self.tokenizer, thinking)

    def save(self, folder: Path | str) -> None:
        self.tokenizer.save(folder)
        settings = {"version": _VERSION, "bodies": self.bodies}
        Path(folder, SETTINGS_FILE).write_text(json.dumps(settings, indent=2) + "\n")
        Path(folder, TEMPLATE_FILE).write_text(chat_template(self.bodies), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        path = Path(folder, SETTINGS_FILE)
        return cls(Tokenizer.load(folder), _read_bodies(path) if path.exists() else "official")

    def _tokenise(self, spans: Iterable[Span]) -> Rendered:
        tokens: list[int] = []
        mask: list[bool] = []
        images: list[Image] = []
        for pieces, sampled in spans:
            for piece in pieces:
                if isinstance(piece, Image):
                    # Pixels are given, never sampled, even in an assistant's message.
                    size = token_count(piece)
                    mask += [sampled] * (len(tokens) - len(mask)) + [False] * size
                    tokens += [self.tokenizer.media_pad] * size
                    images.append(piece)
                else:
                    ids = self._cache.get(piece)
                    tokens += self._encode(piece) if ids is None else ids
            mask += [sampled] * (len(tokens) - len(mask))
        return Rendered(tokens, mask, images)

    def _encode(self, piece: str | Reserved) -> list[int]:
        if isinstance(piece, Reserved):
            ids, size = [self.tokenizer.first_reserved + piece], 1
        else:
            ids, size = self.tokenizer.encode(piece), len(piece)
        # The pieces worth keeping are back after one rendering, so nothing tracks their use.
        if self._cached_characters > _CACHED_CHARACTERS:
            self._cache.clear()
            self._cached_characters = 0
        self._cache[piece] = ids
        self._cached_characters += size
        return ids


def _read_bodies(path: Path) -> Bodies:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as JSON: {error}") from None
    version = settings.get("version") if isinstance(settings, dict) else None
    if version != _VERSION:
        raise UserError(f"{path}: version: this k3 reads {_VERSION}, got {version!r}")
    bodies: Bodies = settings.get("bodies")
    if bodies not in get_args(Bodies):
        raise UserError(f"{path}: bodies: expected official or short, got {bodies!r}")
    return bodies
