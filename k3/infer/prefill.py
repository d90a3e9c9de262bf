"""Reads prompts into a cache, computing no token twice."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor

from k3.infer.engine import Request
from k3.infer.target import Target
from k3.model import Cache
from k3.records.batch import Batch, Images

Prefix = tuple[tuple[int, ...], tuple[bytes, ...]]
"""Tokens, and the pictures among them."""


def prefix_of(request: Request, more: Sequence[int] = ()) -> Prefix:
    pictures = tuple(repr(grid).encode() + pixels.tobytes() for pixels, grid in request.pictures)
    return (*request.tokens, *more), pictures


@dataclass(frozen=True)
class Retained:
    """The last batch's cache, from which the next turn of each conversation goes on."""

    cache: Cache
    rows: dict[Prefix, int] = field(default_factory=dict)

    def find(self, prompts: Sequence[Prefix]) -> list[int]:
        """For each prompt, the row that holds its longest proper prefix, or −1."""
        lengths = sorted({len(tokens) for tokens, _ in self.rows}, reverse=True)
        found = []
        for tokens, pictures in prompts:
            prefixes = ((tokens[:n], pictures) for n in lengths if n < len(tokens))
            found.append(next((self.rows[p] for p in prefixes if p in self.rows), -1))
        return found


def prefill(
    target: Target, retained: Retained, requests: Sequence[Request], chunk_tokens: int
) -> tuple[Cache, Tensor]:
    """Returns a cache with a row for each request, and each one's next logits."""
    prompts = [prefix_of(request) for request in requests]
    distinct = dict(zip(prompts, requests, strict=True))
    sources = retained.find(list(distinct))
    if max(sources) >= 0:
        cache = retained.cache.fork(torch.tensor(sources))
    else:
        cache = _shared_start(target, [list(tokens) for tokens, _ in distinct])

    unread = [
        (request.tokens[known:], request.pictures if source < 0 else ())
        for request, known, source in zip(
            distinct.values(), cache.lengths.tolist(), sources, strict=True
        )
    ]
    last = []
    size = max(1, chunk_tokens // max(len(tokens) for tokens, _ in unread))
    for rows in torch.arange(len(unread)).split(size):
        tokens, pictures = zip(*(unread[row] for row in rows.tolist()), strict=True)
        batch = Batch.of(tokens, Images.pack([p for own in pictures for p in own]))
        last.append(target.feed(cache, rows, batch)[batch.cu_seqlens[1:] - 1])
    logits = target.logits(torch.cat(last))
    if len(distinct) == len(requests):
        return cache, logits
    row_of = {prompt: row for row, prompt in enumerate(distinct)}
    owners = torch.tensor([row_of[prompt] for prompt in prompts])
    return cache.fork(owners), logits[owners]


def _shared_start(target: Target, prompts: list[list[int]]) -> Cache:
    """A row for each prompt, holding the text that all start with: options and tools, mostly."""
    cache = Cache(1, target.model.device)
    placeholder = target.model.config.placeholder
    columns = (set(column) for column in zip(*(prompt[:-1] for prompt in prompts), strict=False))
    shared = [c.pop() for c in takewhile(lambda c: len(c) == 1 and placeholder not in c, columns)]
    if shared and len(prompts) > 1:
        target.feed(cache, torch.tensor([0]), Batch.of([shared]))
    return cache.fork(torch.zeros(len(prompts), dtype=torch.int64))
