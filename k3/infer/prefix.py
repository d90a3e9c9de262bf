"""The prefix cache of a hybrid model.

Latents are kept for every token, in blocks that are named by a chained hash and shared. KDA states
are large, so only some positions have one. A hit is the longest prefix that has both. Nothing here
is ever updated in place: a hit is copied into the running cache.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from k3.config.engine import EngineConfig
from k3.model import Cache
from k3.model.cache import Ints

ID = 8
"""Bytes in a token's id."""
OVERHEAD = 2048
"""What Python spends on an entry, roughly, beside its tensors and its name."""

Name = tuple[bytes, bytes]
"""The hash of some whole blocks, and the ids of up to a block of tokens after them."""
Block = tuple[Tensor, ...]
"""Those tokens' part of each history."""


class Chain:
    """A sequence's ids, and the hash of each run of whole blocks that it starts with."""

    def __init__(self, ids: bytes, block: int) -> None:
        self.ids, self.block, self.hashes = b"", block, [b""]
        self.extend(ids)

    def __len__(self) -> int:
        return len(self.ids) // ID

    def extend(self, ids: bytes) -> None:
        self.ids += ids
        for end in range(len(self.hashes) * self.block, len(self), self.block):
            self.hashes.append(hashlib.blake2b(b"".join(self.name(end)), digest_size=16).digest())

    def name(self, end: int) -> Name:
        """Stands for the first `end` tokens, and for the last block among them."""
        whole = (end - 1) // self.block
        return self.hashes[whole], self.ids[whole * self.block * ID : end * ID]

    def ends(self, end: int) -> list[int]:
        """Where each block of the first `end` tokens ends."""
        return [*range(self.block, end, self.block), end]


@dataclass(frozen=True)
class Entry:
    length: int
    state: Tensor
    blocks: dict[Name, Block]


class Pool:
    """Entries on one device. The least recently used go on to `below`, or are dropped."""

    def __init__(self, device: torch.device, megabytes: float, below: "Pool | None" = None) -> None:
        self.device, self.limit, self.below = device, megabytes * 2**20, below
        self.entries: OrderedDict[Name, Entry] = OrderedDict()
        self.blocks: dict[Name, Block] = {}
        self.bytes = 0
        self._users: Counter[Name] = Counter()
        self._sizes: dict[bytes, Counter[int]] = {}
        """After each hash, the lengths of the last blocks that have a state."""

    def find(self, chain: Chain, longer_than: int) -> Entry | None:
        for whole in reversed(range(longer_than // chain.block, len(chain.hashes))):
            digest, first = chain.hashes[whole], whole * chain.block * ID
            for size in sorted(self._sizes.get(digest, ()), reverse=True):
                if longer_than * ID < first + size <= len(chain.ids):
                    name = (digest, chain.ids[first : first + size])
                    if name in self.entries:
                        self.entries.move_to_end(name)
                        return self.entries[name]
        return None

    def put(self, entry: Entry) -> None:
        name = next(reversed(entry.blocks))
        if name in self.entries:
            self.entries.move_to_end(name)
            return
        for key, block in entry.blocks.items():
            if key not in self.blocks:
                self.blocks[key] = tuple(part.to(self.device) for part in block)
                self.bytes += _bytes(key, block)
            self._users[key] += 1
        blocks = {key: self.blocks[key] for key in entry.blocks}
        self.entries[name] = Entry(entry.length, entry.state.to(self.device), blocks)
        self._sizes.setdefault(name[0], Counter())[len(name[1])] += 1
        self.bytes += entry.state.nbytes + OVERHEAD
        while self.bytes > self.limit:
            evicted = self._evict()
            if self.below and self.below.limit:
                self.below.put(evicted)

    def _evict(self) -> Entry:
        (digest, ids), entry = self.entries.popitem(last=False)
        self.bytes -= entry.state.nbytes + OVERHEAD
        self._sizes[digest] -= Counter([len(ids)])
        if not self._sizes[digest]:
            del self._sizes[digest]
        for key in entry.blocks:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self.bytes -= _bytes(key, self.blocks.pop(key))
        return entry


def _bytes(name: Name, block: Block) -> int:
    return len(name[1]) + sum(part.nbytes for part in block)


class PrefixCache:
    def __init__(self, cache: Cache, config: EngineConfig) -> None:
        self.cache, self.config, self.enabled = cache, config, config.prefix_cache_mb > 0
        self.clear()

    def clear(self) -> None:
        self.host = Pool(torch.device("cpu"), self.config.host_pool_mb)
        self.near = Pool(self.cache.device, self.config.prefix_cache_mb, self.host)

    def find(self, chain: Chain) -> Entry | None:
        near = self.near.find(chain, 0)
        if far := self.host.entries and self.host.find(chain, near.length if near else 0):
            self.near.put(far)
        return far or near

    def matched(self, chain: Chain) -> int:
        """How many tokens lie in whole blocks that are here, with or without a state."""
        return max(self._known(pool, chain, len(chain)) for pool in (self.near, self.host))

    @staticmethod
    def _known(pool: Pool, chain: Chain, end: int) -> int:
        known = 0
        while known + chain.block < end and chain.name(known + chain.block) in pool.blocks:
            known += chain.block
        return known

    def restore(self, rows: Ints, entries: Sequence[Entry]) -> None:
        device = self.cache.device
        blocks = [block for entry in entries for block in entry.blocks.values()]
        histories = [
            torch.cat([p.to(device) for p in parts]) for parts in zip(*blocks, strict=True)
        ]
        states = torch.stack([entry.state.to(device) for entry in entries])
        self.cache.restore(rows, np.array([entry.length for entry in entries]), states, histories)

    def save(self, chains: dict[int, Chain]) -> None:
        """Keeps each row as it stands, copying only the blocks that are new."""
        if not self.enabled:
            return
        lengths, near = self.cache.lengths.numpy(), self.near
        distinct = {chain.name(int(lengths[row])): row for row, chain in chains.items()}
        rows = [row for name, row in distinct.items() if name not in near.entries]
        if not rows:
            return
        firsts, sizes, layouts = [], [], []
        for row, end in zip(rows, lengths[rows].tolist(), strict=True):
            chain = chains[row]
            firsts.append(first := self._known(near, chain, end))
            names = [chain.name(last) for last in chain.ends(end)]
            old, new = names[: first // chain.block], names[first // chain.block :]
            layouts.append((end, {name: near.blocks[name] for name in old}, new))
            sizes += [len(ids) // ID for _, ids in new]
        states, histories = self.cache.save(np.array(rows), np.array(firsts))
        # Copies, since a view would keep its whole batch alive.
        fresh = zip(*(map(torch.clone, h.split(sizes)) for h in histories), strict=True)
        for state, (end, blocks, new) in zip(map(torch.clone, states), layouts, strict=True):
            near.put(
                Entry(end, state, blocks | dict(zip(new, islice(fresh, len(new)), strict=True)))
            )
