"""Which requests get a row of the KV cache, what a pass reads, and the prefix cache.

Keys and values are kept for every token, in blocks that are named by a chained hash and shared.
Recurrent states are large, so only some positions have one. A hit is the longest prefix that has
both. Nothing here is updated in place: a paged cache shares a hit's tokens, and K3's copies them.
"""

import hashlib
import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from k3.config.compute import Compute, EngineConfig
from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.infer.engine import Request, Sampling
from k3.model import K3, Cache
from k3.model.cache import Block, Ints
from k3.model.causal import CausalLM
from k3.records.batch import Patches


@dataclass(frozen=True)
class PromptLimits:
    """What a model takes as a prompt."""

    vocab_size: int
    context: int | None = None
    placeholder: int = -1
    """The token that stands for a part of an image, if the model has a vision tower."""

    @classmethod
    def of(cls, model: CausalLM | ModelConfig) -> "PromptLimits":
        config = model.config if isinstance(model, K3) else model
        if isinstance(config, ModelConfig):
            return cls(config.vocab_size, None, config.placeholder if config.vision else -1)
        return cls(config.vocab_size, config.context)


@dataclass(frozen=True)
class Prompt:
    """A request's tokens and images, checked, and named for the prefix cache."""

    tokens: Ints
    max_tokens: int
    """The request's, or as many as the model's context still holds."""
    images: dict[range, Patches]
    """By the placeholders that each one fills."""

    @classmethod
    def of(cls, request: Request, limits: PromptLimits, longest: int) -> "Prompt":
        """Refuses here what would otherwise fail in a pass, and take other requests with it."""
        if request.max_tokens < 1 or not len(request.tokens):
            raise UserError("a request needs a prompt, and room for at least one token")
        if request.claim > longest:
            raise UserError(
                f"a prompt of {len(request.tokens)} tokens and a reply of up to "
                f"{request.max_tokens} exceed the engine's limit of {longest} tokens"
            )
        tokens = np.array(request.tokens, np.int64)
        most = min(request.max_tokens, (limits.context or longest) - len(tokens))
        if most < 1:
            raise UserError(
                f"a prompt of {len(tokens)} tokens leaves no room for a reply "
                f"in the model's context of {limits.context}"
            )
        if tokens.min() < 0 or tokens.max() >= limits.vocab_size:
            raise UserError(f"a prompt's token ids must lie between 0 and {limits.vocab_size - 1}")
        if limits.placeholder < 0:
            if request.pictures:
                raise UserError("this model has no vision tower, so it cannot take an image")
            return cls(tokens, most, {})
        places = (tokens == limits.placeholder).nonzero()[0].tolist()
        counts = [rows * columns // 4 for _, (_, rows, columns) in request.pictures]
        if sum(counts) != len(places):
            raise UserError(
                f"the images make {sum(counts)} tokens, "
                f"and the prompt has {len(places)} placeholders"
            )
        images, used = {}, 0
        for count, image in zip(counts, request.pictures, strict=True):
            images[range(places[used], places[used + count - 1] + 1)] = image
            used += count
        return cls(tokens, most, images)

    def ids(self) -> bytes:
        """The tokens, with an image's digest in place of its placeholders."""
        ids = self.tokens.copy() if self.images else self.tokens
        for span, (pixels, grid) in self.images.items():
            content = repr(grid).encode() + pixels.tobytes() + ids[span].tobytes()
            digest = np.frombuffer(hashlib.blake2b(content).digest(), np.int64)
            ids[span] = np.resize(digest | np.int64(-(2**63)), len(span))
        return ids.tobytes()

    def cut(self, position: int) -> int:
        """The first place from `position` on where a pass may end: an image is read whole."""
        return next((span.stop for span in self.images if position in span[1:]), position)

    def images_in(self, first: int, end: int) -> list[Patches]:
        return [image for span, image in self.images.items() if first <= span.start < end]


ID = 8
"""Bytes in a token's id."""
OVERHEAD = 2048
"""What Python spends on an entry, roughly, beside its tensors and its name."""

Name = tuple[bytes, bytes]
"""The hash of some whole blocks, and the ids of up to a block of tokens after them."""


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
class PrefixEntry:
    length: int
    state: Tensor
    blocks: dict[Name, Block]


class Pool:
    """Entries on one device. The least recently used go on to `below`, or are dropped."""

    def __init__(self, device: torch.device, limit: float, below: "Pool | None" = None) -> None:
        self.device, self.limit, self.below = device, limit, below
        self.entries: OrderedDict[Name, PrefixEntry] = OrderedDict()
        self.blocks: dict[Name, Block] = {}
        self.bytes = 0
        self._users: Counter[Name] = Counter()
        self._sizes: dict[bytes, Counter[int]] = {}
        """After each hash, the lengths of the last blocks that have a state."""

    def find(self, chain: Chain, longer_than: int) -> PrefixEntry | None:
        for whole in reversed(range(longer_than // chain.block, len(chain.hashes))):
            digest, first = chain.hashes[whole], whole * chain.block * ID
            for size in sorted(self._sizes.get(digest, ()), reverse=True):
                if longer_than * ID < first + size <= len(chain.ids):
                    name = (digest, chain.ids[first : first + size])
                    if name in self.entries:
                        self.entries.move_to_end(name)
                        return self.entries[name]
        return None

    def put(self, entry: PrefixEntry) -> None:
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
        self.entries[name] = PrefixEntry(entry.length, entry.state.to(self.device), blocks)
        self._sizes.setdefault(name[0], Counter())[len(name[1])] += 1
        self.bytes += entry.state.nbytes + OVERHEAD
        while self.bytes > self.limit:
            evicted = self._evict()
            if self.below and self.below.limit:
                self.below.put(evicted)

    def _evict(self) -> PrefixEntry:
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


def _gpu_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


class PrefixCache:
    def __init__(self, cache: Cache, config: EngineConfig) -> None:
        self.cache, self.config, self.enabled = cache, config, config.prefix_cache_mb != 0
        self.clear()

    def clear(self) -> None:
        self.host = Pool(torch.device("cpu"), self.config.host_pool_mb * 2**20)
        limit = self.config.prefix_cache_bytes(_gpu_memory(self.cache.device))
        self.near = Pool(self.cache.device, limit, self.host)

    def find(self, chain: Chain) -> PrefixEntry | None:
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

    def restore(self, rows: Ints, entries: Sequence[PrefixEntry]) -> None:
        device = self.cache.device
        blocks = [block for entry in entries for block in entry.blocks.values()]
        states = torch.stack([entry.state.to(device) for entry in entries])
        self.cache.restore(rows, np.array([entry.length for entry in entries]), states, blocks)

    def save(self, chains: dict[int, Chain]) -> dict[int, PrefixEntry]:
        """Keeps each row as it stands, adding only the blocks that are new."""
        if not self.enabled:
            return {}
        lengths, near = self.cache.lengths.numpy(), self.near
        names = {row: chain.name(int(lengths[row])) for row, chain in chains.items()}
        entries = {name: near.entries[name] for name in names.values() if name in near.entries}
        rows = list({name: row for row, name in names.items() if name not in entries}.values())
        firsts, sizes, layouts = [], [], []
        for row, end in zip(rows, lengths[rows].tolist(), strict=True):
            chain = chains[row]
            firsts.append(first := self._known(near, chain, end))
            keys = [chain.name(last) for last in chain.ends(end)]
            old, new = keys[: first // chain.block], keys[first // chain.block :]
            layouts.append((end, {key: near.blocks[key] for key in old}, new))
            sizes += [len(ids) // ID for _, ids in new]
        if rows:
            states, saved = self.cache.save(np.array(rows), np.array(firsts), sizes)
            fresh = iter(saved)
            for state, (end, blocks, new) in zip(map(torch.clone, states), layouts, strict=True):
                blocks |= zip(new, islice(fresh, len(new)), strict=True)
                entries[new[-1]] = PrefixEntry(end, state, blocks)
                near.put(entries[new[-1]])
        return {row: entries[name] for row, name in names.items()}


SHARED = 16
"""A request waits for another to read a common start if that saves it so many tokens."""
ROOM = 64
"""Tokens of a reply for which a row has room at first."""


@dataclass(eq=False, slots=True)
class OpenRequest:
    ticket: int
    prompt: Prompt
    chain: Chain
    sampling: Sampling
    seed: int
    row: int = -1
    cached: int = 0
    read: int = 0
    saved: int = 0
    """The last position at which the prefix cache held its state."""
    marks: list[int] = field(default_factory=list)
    """The positions, in order, at which its state is yet to be saved."""
    branch: int = 0
    """One more such position, while it lies ahead: where the first of its followers parts."""
    leader: "OpenRequest | None" = None
    handed: PrefixEntry | None = None
    """What its leader read for it, which the prefix cache may have been too small to keep."""
    long: bool = False
    prompt_scores: list[dict[int, float]] = field(default_factory=list)

    @property
    def claim(self) -> int:
        return len(self.prompt.tokens) + self.prompt.max_tokens

    @property
    def next_mark(self) -> int:
        return min(self.marks[0], self.branch) if self.branch > self.read else self.marks[0]

    @property
    def outlook(self) -> tuple[bool, bytes]:
        """Equal for requests that are about to read the same. None waits for a slower class."""
        return self.long, self.chain.ids[: (self.saved + SHARED) * ID]


def _cache_bytes(config: EngineConfig, device: torch.device) -> int:
    if config.kv_cache_mb:
        return int(config.kv_cache_mb * 2**20)
    return memory // 4 if (memory := _gpu_memory(device)) else 2**31


def _prefill_tokens(device: torch.device) -> int:
    """On a GPU, a tile of a product's rows for each multiprocessor."""
    if device.type == "cuda":
        return 64 * int(torch.cuda.get_device_properties(device).multi_processor_count)
    return 256


class Scheduler:
    """First come, first served. A request claims all the cache it may need, so none is evicted."""

    def __init__(self, cache: Cache, compute: Compute, serving: bool, token_bytes: int = 0) -> None:
        self.cache, self.prefixes = cache, PrefixCache(cache, compute.engine)
        self.serving = serving
        self.capacity, serve = compute.engine.cache_tokens, compute.engine.serve
        self.room = self.capacity
        """Tokens that running requests may claim together. One that runs alone may claim more."""
        if token_bytes:
            self.room = min(self.room, _cache_bytes(compute.engine, cache.device) // token_bytes)
        self.budget = self.long_budget = compute.micro_batch_tokens
        if serving:
            self.budget = serve.prefill_tokens or _prefill_tokens(cache.device)
            self.long_budget = serve.long_prefill_tokens or _prefill_tokens(cache.device) // 16
        self.long_from = serve.classes[0].prompt_tokens
        self.waiting: dict[int, OpenRequest] = {}
        self.reading: dict[int, OpenRequest] = {}
        self.running: dict[int, OpenRequest] = {}
        """By row; the other two are by ticket."""
        self.claimed = 0
        """By waiting requests too."""
        self._held = self._short = 0
        self._most = compute.max_sequences
        self._free = list(range(self._most))

    def add(self, job: OpenRequest) -> None:
        self.waiting[job.ticket] = job
        self.claimed += job.claim

    def remove(self, jobs: Sequence[OpenRequest]) -> None:
        for job in jobs:
            self.claimed -= job.claim
            self.reading.pop(job.ticket, None)
            if self.waiting.pop(job.ticket, None) is None:
                del self.running[job.row]
                heapq.heappush(self._free, job.row)
                self._held -= job.claim
                self._short -= not job.long

    def admit(self) -> list[OpenRequest]:
        """Gives rows to waiting requests. Returns those whose whole prompt was in the cache."""
        if not self.waiting or not self._free:
            return []
        leaders = {job.outlook: job for job in self.reading.values()}
        admitted: dict[OpenRequest, PrefixEntry | None] = {}
        rows, room = len(self._free), self.room - self._held
        for job in self.waiting.values():
            # A follower keeps its place in the queue, so that a group starts together.
            rows, room = rows - 1, room - job.claim
            if rows < 0 or (room < 0 and (self.running or admitted)):
                break
            if job.leader and job.leader.ticket in self.reading and job.leader.saved <= job.saved:
                continue
            hits = [hit for hit in (self.prefixes.find(job.chain), job.handed) if hit]
            reuses = self.prefixes.enabled and not job.sampling.score_prompt
            entry = max(hits, key=lambda hit: hit.length, default=None) if reuses else None
            job.cached = job.read = job.saved = entry.length if entry else 0
            job.long = len(job.chain) - job.read > self.long_from
            job.leader = None
            if job.read < len(job.chain):
                leader = leaders.setdefault(job.outlook, job)
                if leader is not job and reuses and self._follow(job, leader):
                    continue
                self.reading[job.ticket] = job
                job.marks = self._marks(job)
            admitted[job], job.handed = entry, None
        if admitted:
            self._seat(admitted)
        return [job for job in admitted if job.ticket not in self.reading]

    @staticmethod
    def _follow(job: OpenRequest, leader: OpenRequest) -> bool:
        common = min(len(job.chain), len(leader.chain))
        if job.chain.ids != leader.chain.ids:
            ours, theirs = (np.frombuffer(j.chain.ids, np.int64, common) for j in (job, leader))
            common = int(np.append(ours != theirs, True).argmax())
        if common <= max(leader.read, job.read):
            return False
        leader.branch = min(leader.branch, common) if leader.branch > leader.read else common
        job.leader = leader
        return True

    def _marks(self, job: OpenRequest) -> list[int]:
        """Its end; its last block's start; and where it leaves blocks that lacked only a state."""
        length, block = len(job.chain), job.chain.block
        if length <= block or not self.prefixes.enabled:
            return [length]
        marks = {length, (length - 1) // block * block, self.prefixes.matched(job.chain)}
        return sorted({job.prompt.cut(mark) for mark in marks if mark > job.read})

    def _seat(self, admitted: dict[OpenRequest, PrefixEntry | None]) -> None:
        for job in admitted:
            job.row = heapq.heappop(self._free)
            self.running[job.row] = self.waiting.pop(job.ticket)
            self._held += job.claim
            self._short += not job.long
        rows = np.array([job.row for job in admitted])
        if rows.max() >= len(self.cache.lengths):
            self.cache.grow(min(self._most, max(int(rows.max()) + 1, 2 * len(self.cache.lengths))))
        rooms = [len(job.chain) + min(job.prompt.max_tokens, ROOM) for job in admitted]
        self.cache.reserve(rows, np.array(rooms))
        hits = np.array([entry is not None for entry in admitted.values()])
        if hits.any():
            self.prefixes.restore(rows[hits], [entry for entry in admitted.values() if entry])
        if not hits.all():
            self.cache.clear(rows[~hits])

    def chunks(self) -> dict[OpenRequest, int]:
        """How far each prompt is read in this pass.

        While a short request runs, long prompts share a small budget, so that its steps stay quick.
        """
        chunks, budget = {}, self.budget
        long_budget = self.long_budget if self._short else budget
        for job in sorted(self.reading.values(), key=lambda job: job.long):
            if (allowed := min(budget, long_budget) if job.long else budget) <= 0:
                break
            chunks[job] = end = job.prompt.cut(min(job.read + allowed, job.next_mark))
            budget -= end - job.read
            long_budget -= job.long * (end - job.read)
        return chunks

    def advance(self, chunks: dict[OpenRequest, int]) -> list[OpenRequest]:
        """Notes that the chunks were read. Returns the requests whose prompts are now complete."""
        marked = {}
        for job, end in chunks.items():
            # A client may ask again, or rewrite the reply; an episode only ever goes on from it.
            if end == job.next_mark and (self.serving or end < len(job.chain) or end == job.branch):
                marked[job.row], job.saved = job.chain, end
            if end == job.marks[0]:
                job.marks.pop(0)
            job.read = end
        entries = self.prefixes.save(marked)
        for job in self.waiting.values() if entries else ():
            if (leader := job.leader) and leader in chunks and leader.row in entries:
                common = leader.chain.ids[: leader.saved * ID]
                job.handed = entries[leader.row] if job.chain.ids.startswith(common) else job.handed
        return [self.reading.pop(job.ticket) for job in chunks if not job.marks]
