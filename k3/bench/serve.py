"""`k3 serve` over HTTP: against itself with the draft and the prefix cache off, and under load."""

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import TypeVar

import numpy as np
from scipy import stats

from k3.bench.ratio import Ratio
from k3.bench.serve_client import Answer, Client, Json, served
from k3.bench.serve_model import questions, train_stand_in
from k3.chat import Tokenizer, message_to_openai, tool_to_openai
from k3.config.compute import Compute

REPLY = 64
DOCUMENT, TURN, CONVERSATIONS = 1000, 200, 3
SINGLES, SAMPLES, SAMPLE_TOKENS = 16, 120, 6
STREAMS, STREAM_REQUESTS = 32, 192
SHORTS, SHORT_TOKENS, SHORT_PAUSE, LONGS, LONG_TOKENS = 40, 24, 0.03, 16, 2048
MIXED, WARM_UP = 2000, 500
CACHE_MB = 8
"""So small that the warm-up fills it. A cache that is still filling would look like a leak."""
MALFORMED: Sequence[Json | bytes] = (
    *(b'{"messages": [', b"\xff\xfe\x00", b"[]", {"messages": []}, {"prompt": [-1]}),
    {"messages": [{"role": "tool", "content": "no call"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]},
    {"prompt": "a", "temperature": -1},
    {"prompt": "a", "max_tokens": 10**12},
    {"prompt": "a", "model": "no such model"},
)

_T = TypeVar("_T")


def measure(compute: Compute, folder: Path | None = None) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory(prefix="k3-bench-") as scratch:
        if folder is None:
            train_stand_in(folder := Path(scratch), compute)
        yield from asyncio.run(_measure(folder, compute))


async def _measure(folder: Path, compute: Compute) -> list[Ratio]:
    def with_cache(megabytes: int) -> Compute:
        sizes = {"prefix_cache_mb": megabytes, "host_pool_mb": megabytes}
        return compute.model_copy(update={"engine": compute.engine.model_copy(update=sizes)})

    load = _Load(Tokenizer.load(folder))
    async with served(folder, with_cache(CACHE_MB)) as small:
        last = await endurance(small, load)
    async with (
        served(folder, compute) as full,
        served(folder, with_cache(0), "--no-draft") as bare,
    ):
        for client in (full, bare):
            await client.ask(load.chat(0))
        return [
            *await tenth_turn(full, bare, load),
            *await draft(full, bare, load),
            await streams(bare, load),
            await burst(full, load),
            *last,
        ]


class _Load:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.rng = tokenizer, Random(0)
        asked = questions("test", 128)
        self._chats = [
            {
                "messages": [message_to_openai(message) for message in question.messages],
                "tools": [tool_to_openai(tool) for tool in question.tools],
            }
            for question in asked
        ]
        self._corpus = tokenizer.encode(" ".join(question.answer.thinking for question in asked))

    def chat(self, index: int, **options: object) -> Json:
        chat = self._chats[index % len(self._chats)]
        return {**chat, "seed": index, "max_tokens": REPLY, **options}

    def tokens(self, length: int) -> list[int]:
        """That no cache has seen."""
        runs = (self.rng.randrange(len(self._corpus) - 8) for _ in range(length // 8))
        return [token for start in runs for token in self._corpus[start : start + 8]]


async def _each(work: Callable[[int], Awaitable[_T]], indices: range, clients: int) -> list[_T]:
    """Each client takes the next index as soon as it is free."""
    left = iter(indices)

    async def client() -> list[_T]:
        return [await work(index) for index in left]

    parts = await asyncio.gather(*(client() for _ in range(clients)))
    return [result for part in parts for result in part]


def _same(name: str, pairs: Sequence[Sequence[Answer]]) -> Ratio:
    same = sum(ours.output == theirs.output for ours, theirs in pairs)
    return Ratio(f"{name}: same output", same / len(pairs), 1, f"{same} of {len(pairs)} replies")


async def tenth_turn(full: Client, bare: Client, load: _Load) -> list[Ratio]:
    pairs = []
    for seed in range(CONVERSATIONS):
        messages = [{"role": "system", "content": load.tokenizer.decode(load.tokens(DOCUMENT))}]
        for _ in range(10):
            messages += [{"role": "user", "content": load.tokenizer.decode(load.tokens(TURN))}]
            body = {"messages": messages, "seed": seed, "max_tokens": 8}
            answer = await full.ask(body)
            said = {"content": answer.text, "reasoning_content": answer.thinking}
            messages = [*messages, {"role": "assistant", **said}]
        pairs.append((answer, await bare.ask(body)))
    warm, cold = (median(answer.first for answer in side) for side in zip(*pairs, strict=True))
    detail = f"{warm * 1e3:.0f} against {cold * 1e3:.0f} ms; "
    detail += f"{answer.cached_tokens:,} of {answer.prompt_tokens:,} tokens cached"
    return [Ratio("tenth turn: first token", cold / warm, 5, detail), _same("tenth turn", pairs)]


async def draft(full: Client, bare: Client, load: _Load) -> list[Ratio]:
    """Speed is counted from the first token on, since only one side has a prefix cache."""
    pairs = [[await side.ask(load.chat(i)) for side in (full, bare)] for i in range(SINGLES)]
    fast, slow = (
        sum(a.tokens - 1 for a in side) / sum(a.last - a.first for a in side)
        for side in zip(*pairs, strict=True)
    )
    detail = f"{fast:,.0f} against {slow:,.0f} tokens a second"

    def sample(side: Client, seed: int) -> Awaitable[Answer]:
        return side.ask(load.chat(0, seed=seed, max_tokens=SAMPLE_TOKENS))

    # Other seeds on each side, and few enough clients for the draft to run.
    ours = await _each(lambda seed: sample(full, seed), range(SAMPLES), 4)
    theirs = await _each(lambda seed: sample(bare, seed), range(SAMPLES, 2 * SAMPLES), STREAMS)
    chance, kinds = equal_distribution(*([a.output for a in side] for side in (ours, theirs)))
    sizes = f"χ² of {SAMPLES} replies each, in {kinds} kinds"
    return [
        Ratio("draft: one stream", fast / slow, 1.5, detail),
        _same("draft", pairs),
        Ratio("draft: equal distribution, p", chance, 0.01, sizes),
    ]


def equal_distribution(
    ours: Sequence[Sequence[str]], theirs: Sequence[Sequence[str]]
) -> tuple[float, int]:
    """Pearson's p, and the kinds of reply: each is named by its longest start that ten share."""
    sides = [["\0".join(reply) for reply in side] for side in (ours, theirs)]
    kinds, unsorted = [], [(text, n) for n, side in enumerate(sides) for text in side]
    for length in reversed(range(max(len(text) for text, _ in unsorted) + 1)):
        starts = Counter(text[:length] for text, _ in unsorted)
        for start in (start for start, size in starts.items() if size >= 10):
            kinds.append(np.bincount([n for t, n in unsorted if t[:length] == start], minlength=2))
        unsorted = [(text, n) for text, n in unsorted if starts[text[:length]] < 10]
    return float(stats.chi2_contingency(kinds, correction=False).pvalue), len(kinds)


async def streams(bare: Client, load: _Load) -> Ratio:
    rates = []
    for clients, requests in ((1, SINGLES), (STREAMS, STREAM_REQUESTS)):
        started = time.perf_counter()
        answers = await _each(lambda index: bare.ask(load.chat(index)), range(requests), clients)
        rates.append(sum(answer.tokens for answer in answers) / (time.perf_counter() - started))
    detail = f"{rates[1]:,.0f} against {rates[0]:,.0f} tokens a second; a request reads "
    detail += f"{fmean(a.prompt_tokens for a in answers):.0f} "
    detail += f"and writes {fmean(a.tokens for a in answers):.0f}"
    return Ratio(f"{STREAMS} streams: throughput", rates[1] / rates[0], 8, detail)


async def burst(full: Client, load: _Load) -> Ratio:
    async def slowest(first: int) -> float:
        seconds = []
        for index in range(first, first + SHORTS):
            seconds.append((await full.ask(load.chat(index, max_tokens=SHORT_TOKENS))).last)
            await asyncio.sleep(SHORT_PAUSE)
        return float(np.percentile(seconds, 95))

    async def long() -> None:
        while True:
            await full.ask({"prompt": load.tokens(LONG_TOKENS), "max_tokens": REPLY, "seed": 0})
            next(finished)

    alone, finished = await slowest(SINGLES), count()
    longs = [asyncio.create_task(long()) for _ in range(LONGS)]
    beside = await slowest(SINGLES + SHORTS)
    for task in longs:
        if not task.cancel():
            task.result()
    await asyncio.wait(longs)
    detail = f"{beside * 1e3:.0f} against {alone * 1e3:.0f} ms; {next(finished)} long ones finished"
    return Ratio("burst: short requests' 95th percentile", beside / alone, 2, detail, at_most=True)


async def endurance(client: Client, load: _Load) -> list[Ratio]:
    async def request(index: int) -> int:
        kind, brief = index % 10, load.rng.randint(1, 4)
        if kind < 2:
            return (await client.send(load.rng.choice(MALFORMED))).status
        body = load.chat(index // 10, max_tokens=brief, seed=index)
        if kind < 4:
            return (await client.send(body | {"max_tokens": 1000}, leave=True)).status
        if kind < 7:
            body = {"prompt": load.tokens(8), "max_tokens": brief, "seed": index, "stop": "="}
        options: list[Json] = [
            {"stream": False},
            {"n": 2},
            {"top_p": 0.9},
            {"logprobs": 2 if kind < 7 else True},
        ]
        return (await client.send(body | load.rng.choice(options))).status

    statuses = await _each(request, range(WARM_UP), STREAMS)
    before = client.server.memory_info().rss
    statuses += await _each(request, range(WARM_UP, MIXED), STREAMS)
    after, kinds = client.server.memory_info().rss, Counter(status // 100 for status in statuses)
    name = f"{MIXED:,} mixed requests"
    counts = f"{kinds[2]} answered or left, {kinds[4]} refused, {kinds[5]} failed"
    sizes = f"{after / 2**20:.1f} MiB, and {before / 2**20:.1f} after the first {WARM_UP}"
    return [
        Ratio(f"{name}: share of 5xx", kinds[5] / MIXED, 0, counts, at_most=True),
        Ratio(f"{name}: memory", after / before, 1.01, sizes, at_most=True),
    ]
