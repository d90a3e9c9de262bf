"""Which requests get a row of the cache, and which part of their prompts a pass reads."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from k3.config.compute import Compute
from k3.infer.engine import Sampling
from k3.infer.prefix import ID, Chain, Entry, PrefixCache
from k3.infer.prompt import Prompt
from k3.model import Cache

SHARED = 16
"""A request waits for another to read a common start if that saves it so many tokens."""
ROOM = 64
"""Tokens of a reply for which a row has room at first."""


@dataclass(eq=False, slots=True)
class Job:
    ticket: int
    prompt: Prompt
    chain: Chain
    max_tokens: int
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
    leader: "Job | None" = None
    long: bool = False

    @property
    def claim(self) -> int:
        return len(self.prompt.tokens) + self.max_tokens

    @property
    def next_mark(self) -> int:
        return min(self.marks[0], self.branch) if self.branch > self.read else self.marks[0]

    @property
    def outlook(self) -> tuple[bool, bytes]:
        """Equal for requests that are about to read the same. None waits for a slower class."""
        return self.long, self.chain.ids[: (self.saved + SHARED) * ID]


class Scheduler:
    """First come, first served. A request claims all the cache it may need, so none is evicted."""

    def __init__(self, cache: Cache, compute: Compute, serving: bool) -> None:
        self.cache, self.prefixes = cache, PrefixCache(cache, compute.engine)
        self.serving = serving
        self.capacity, serve = compute.engine.cache_tokens, compute.engine.serve
        self.budget = serve.prefill_tokens if serving else compute.micro_batch_tokens
        self.long_budget = serve.long_prefill_tokens if serving else self.budget
        self.long_from = serve.classes[0].prompt_tokens
        self.waiting: dict[int, Job] = {}
        self.reading: dict[int, Job] = {}
        self.running: dict[int, Job] = {}
        """By row; the other two are by ticket."""
        self.claimed = 0
        """By waiting requests too."""
        self._held = self._short = 0
        self._most = compute.max_sequences
        self._free = list(range(self._most))

    def add(self, job: Job) -> None:
        self.waiting[job.ticket] = job
        self.claimed += job.claim

    def remove(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.claimed -= job.claim
            self.reading.pop(job.ticket, None)
            if self.waiting.pop(job.ticket, None) is None:
                del self.running[job.row]
                heapq.heappush(self._free, job.row)
                self._held -= job.claim
                self._short -= not job.long

    def admit(self) -> list[Job]:
        """Gives rows to waiting requests. Returns those whose whole prompt was in the cache."""
        if not self.waiting or not self._free:
            return []
        leaders = {job.outlook: job for job in self.reading.values()}
        admitted: dict[Job, Entry | None] = {}
        rows, room = len(self._free), self.capacity - self._held
        for job in self.waiting.values():
            # A follower keeps its place in the queue, so that a group starts together.
            rows, room = rows - 1, room - job.claim
            if rows < 0 or room < 0:
                break
            if job.leader and job.leader.ticket in self.reading and job.leader.saved <= job.saved:
                continue
            entry = self.prefixes.find(job.chain)
            job.cached = job.read = job.saved = entry.length if entry else 0
            job.long = len(job.chain) - job.read > self.long_from
            job.leader = None
            if job.read < len(job.chain):
                leader = leaders.setdefault(job.outlook, job)
                if leader is not job and self.prefixes.enabled and self._follow(job, leader):
                    continue
                self.reading[job.ticket] = job
                job.marks = self._marks(job)
            admitted[job] = entry
        if admitted:
            self._seat(admitted)
        return [job for job in admitted if job.ticket not in self.reading]

    @staticmethod
    def _follow(job: Job, leader: Job) -> bool:
        common = min(len(job.chain), len(leader.chain))
        if job.chain.ids != leader.chain.ids:
            ours, theirs = (np.frombuffer(j.chain.ids, np.int64, common) for j in (job, leader))
            common = int(np.append(ours != theirs, True).argmax())
        if common <= max(leader.read, job.read):
            return False
        leader.branch = min(leader.branch, common) if leader.branch > leader.read else common
        job.leader = leader
        return True

    def _marks(self, job: Job) -> list[int]:
        """Its end; its last block's start; and where it leaves blocks that lacked only a state."""
        length, block = len(job.chain), job.chain.block
        if length <= block or not self.prefixes.enabled:
            return [length]
        marks = {length, (length - 1) // block * block, self.prefixes.matched(job.chain)}
        return sorted({job.prompt.cut(mark) for mark in marks if mark > job.read})

    def _seat(self, admitted: dict[Job, Entry | None]) -> None:
        for job in admitted:
            job.row = heapq.heappop(self._free)
            self.running[job.row] = self.waiting.pop(job.ticket)
            self._held += job.claim
            self._short += not job.long
        rows = np.array([job.row for job in admitted])
        if rows.max() >= len(self.cache.lengths):
            self.cache.grow(min(self._most, max(int(rows.max()) + 1, 2 * len(self.cache.lengths))))
        rooms = [len(job.chain) + min(job.max_tokens, ROOM) for job in admitted]
        self.cache.reserve(rows, np.array(rooms))
        hits = np.array([entry is not None for entry in admitted.values()])
        if hits.any():
            self.prefixes.restore(rows[hits], [entry for entry in admitted.values() if entry])
        if not hits.all():
            self.cache.clear(rows[~hits])

    def chunks(self) -> dict[Job, int]:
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

    def advance(self, chunks: dict[Job, int]) -> list[Job]:
        """Notes that the chunks were read. Returns the requests whose prompts are now complete."""
        marked = {}
        for job, end in chunks.items():
            # A client may ask again, or rewrite the reply; an episode only ever goes on from it.
            if end == job.next_mark and (self.serving or end < len(job.chain) or end == job.branch):
                marked[job.row], job.saved = job.chain, end
            if end == job.marks[0]:
                job.marks.pop(0)
            job.read = end
        self.prefixes.save(marked)
        return [self.reading.pop(job.ticket) for job in chunks if not job.marks]
