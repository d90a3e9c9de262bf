"""A user's conversations as memory-mapped tokens."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from k3.chat import Rendered, Renderer
from k3.chat.images import png_bytes, read_image
from k3.config.supervised import ConversationFiles
from k3.data.clean.dedup import EvaluationSets, Words
from k3.data.read.conversations import KEYS, Conversation, conversation_of
from k3.data.read.fields import Broken
from k3.data.read.records import Reading, file_records, hopeless, parsed, record_files
from k3.data.report import RecordOrigin, Tally
from k3.data.shards import ShardWriter, Tokens, TokenShard
from k3.errors import UserError
from k3.records.message import Image
from k3.seeds import derive

_SHARDS = {"tokens": np.uint32, "mask": np.uint8, "images": np.uint8, "shown": np.int64}
CHARACTERS_A_TOKEN = 64
"""No token is longer, as a rule, so a huge conversation is known to be too long unread."""


@dataclass(frozen=True)
class Tokenised:
    tokens: Tokens
    weights: NDArray[np.float32]
    """For each token but the first."""
    images: list[Image]


class Chats:
    def __init__(
        self,
        config: ConversationFiles,
        chat: Renderer,
        evaluation_sets: EvaluationSets,
        scratch: Path,
        *,
        vision: bool,
    ) -> None:
        self.config, self.tally = config, Tally(reading=Reading(config.columns))
        self._chat, self._evaluation_sets, self._vision = chat, evaluation_sets, vision
        scratch.mkdir(exist_ok=True)
        with self.tally.reading.reported(config.path), ExitStack() as stack:
            writers = [stack.enter_context(ShardWriter(scratch, *s)) for s in _SHARDS.items()]
            draws = np.array(self._tokenise(writers))
        self.tally.require_whole(config.path, config.max_broken)
        if not len(draws):
            raise UserError(f"{config.path}: nothing is left to train on: {self.tally.summary()}")
        if self.tally.kept < self.tally.records - len(self.tally.broken):
            logging.getLogger(__name__).warning("%s: %s", config.path, self.tally.summary())
        self._shards = [TokenShard(scratch, name) for name in _SHARDS]
        # However small the file, one conversation is held out and one is trained on.
        held = (draws < config.held_out) | ((draws == draws.min()) & bool(config.held_out))
        held &= draws < draws.max()
        self._train, self._held = np.flatnonzero(~held), np.flatnonzero(held)
        self.tally.facts = {"held_out": len(self._held)}

    def __len__(self) -> int:
        """Of those to train on."""
        return len(self._train)

    def __getitem__(self, place: int) -> Tokenised:
        return self._load(self._train[place])

    def held_out(self, limit: int) -> list[Tokenised]:
        return [self._load(int(index)) for index in islice(self._held, limit)]

    def _load(self, index: int) -> Tokenised:
        tokens, mask, images, shown = self._shards
        files = (images.document(number).tobytes() for number in shown.document(index))
        weights = mask.document(index)[1:].astype(np.float32)
        return Tokenised(tokens.document(index), weights, list(map(read_image, files)))

    def _tokenise(self, writers: Sequence[ShardWriter]) -> list[float]:
        """Returns a draw in 0…1 for each one kept. Those that open alike draw alike."""
        tokens, mask, images, shown = writers
        tally, draws = self.tally, list[float]()
        for file in record_files(self.config.path):
            records = file_records(file, tally.reading.keys(KEYS))
            for record in parsed(records, conversation_of, "not a conversation", tally.reading):
                tally.records += 1
                origin = RecordOrigin(file.name, record.place.line)
                if isinstance(record, Broken):
                    tally.set_aside(record, origin)
                    if hopeless(len(tally.broken), tally.records):
                        return draws
                elif rendered := self._render(record, origin):
                    tally.kept += 1
                    tokens.add(rendered.tokens)
                    mask.add(rendered.mask)
                    shown.add(np.arange(len(rendered.images)) + images.documents)
                    for image in rendered.images:
                        images.add(np.frombuffer(png_bytes(image), np.uint8))
                    request = next((m.text for m in record.messages if m.role == "user"), "")
                    draws.append(derive("held out", repr(Words(request).words)) / 2**63)
        return draws

    def _render(self, record: Conversation, origin: RecordOrigin) -> Rendered | None:
        config, tally = self.config, self.tally
        text = "\n".join(filter(None, (t for m in record.messages for t in (m.thinking, m.text))))
        if record.undesirable:
            tally.drop("read", "labelled as a bad example", origin, text)
            return None
        if len(text) > CHARACTERS_A_TOKEN * config.max_tokens:
            tally.drop("length", "too long", origin, text, f"{len(text):,} characters")
            return None
        effort = record.effort or config.effort
        rendered = self._chat.render(
            record.messages,
            tools=record.tools,
            effort=effort,
            prompt=False,
            untrained=record.untrained,
        )
        if (length := len(rendered.tokens)) > config.max_tokens:
            tally.drop("length", "too long", origin, text, f"{length:,} tokens")
            return None
        replies = [message for message in record.messages if message.role == "assistant"]
        trained = [index not in record.untrained for index in range(len(replies))]
        if not any(
            t and (r.content or r.thinking or r.tool_calls)
            for t, r in zip(trained, replies, strict=True)
        ):
            tally.drop("length", "without assistant tokens", origin, text)
            return None
        if rendered.images and not self._vision:
            raise UserError(f"{record.place}: it shows an image, and the model has no vision")
        if place := self._evaluation_sets.overlapping(Words(text)):
            tally.drop("evaluation", "overlap", origin, text, place)
            return None
        return rendered
