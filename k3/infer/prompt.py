"""A request's tokens and pictures, checked, and named for the prefix cache."""

import hashlib
from dataclasses import dataclass

import numpy as np

from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.infer.engine import Request
from k3.model.cache import Ints
from k3.records.batch import Patches


@dataclass(frozen=True)
class Prompt:
    tokens: Ints
    pictures: dict[range, Patches]
    """By the placeholders that each one fills."""

    @classmethod
    def of(cls, request: Request, config: ModelConfig, longest: int) -> "Prompt":
        """Refuses here what would otherwise fail in a pass, and take other requests with it."""
        if request.max_tokens < 1 or not len(request.tokens):
            raise UserError("a request needs a prompt, and room for at least one token")
        if request.claim > longest:
            raise UserError(
                f"a prompt of {len(request.tokens)} tokens and a reply of up to "
                f"{request.max_tokens} exceed the engine's limit of {longest} tokens"
            )
        tokens = np.array(request.tokens, np.int64)
        if tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise UserError(f"a prompt's token ids must lie between 0 and {config.vocab_size - 1}")
        if config.vision is None:
            if request.pictures:
                raise UserError("this model has no vision tower, so it cannot take a picture")
            return cls(tokens, {})
        places = (tokens == config.placeholder).nonzero()[0].tolist()
        counts = [rows * columns // 4 for _, (_, rows, columns) in request.pictures]
        if sum(counts) != len(places):
            raise UserError(
                f"the pictures make {sum(counts)} tokens, "
                f"and the prompt has {len(places)} placeholders"
            )
        pictures, used = {}, 0
        for count, picture in zip(counts, request.pictures, strict=True):
            pictures[range(places[used], places[used + count - 1] + 1)] = picture
            used += count
        return cls(tokens, pictures)

    def ids(self) -> bytes:
        """The tokens, with a picture's digest in place of its placeholders."""
        ids = self.tokens.copy() if self.pictures else self.tokens
        for span, (pixels, grid) in self.pictures.items():
            content = repr(grid).encode() + pixels.tobytes() + ids[span].tobytes()
            digest = np.frombuffer(hashlib.blake2b(content).digest(), np.int64)
            ids[span] = np.resize(digest | np.int64(-(2**63)), len(span))
        return ids.tobytes()

    def cut(self, position: int) -> int:
        """The first place from `position` on where a pass may end: a picture is read whole."""
        return next((span.stop for span in self.pictures if position in span[1:]), position)

    def pictures_in(self, first: int, end: int) -> list[Patches]:
        return [picture for span, picture in self.pictures.items() if first <= span.start < end]
