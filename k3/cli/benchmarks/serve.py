"""`k3 serve` over HTTP: against itself with the draft and the prefix cache off, and under load.

It ends with the race against llama.cpp.
"""

import asyncio
import importlib.util
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean, median
from typing import Any, TypeVar

import aiohttp
import numpy as np
import psutil
import yaml
from scipy import stats

from k3 import checkpoint
from k3.chat import (
    ChatFormat,
    Tokenizer,
    message_to_openai,
    text_pieces,
    tool_to_openai,
    train_tokenizer,
)
from k3.checkpoint import gguf, hub
from k3.cli.benchmarks.ratio import Ratio
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.optimizer import OptimizerConfig
from k3.data.corpus import Split
from k3.envs.task import draw
from k3.errors import UserError
from k3.model import K3, Quantization
from k3.model.device import prepare
from k3.model.initialize import initialize
from k3.records.batch import Example
from k3.records.message import Message, Tool
from k3.train import Learner
from k3.train.acceptance import Acceptance
from k3.train.next_token import NextToken

# `k3 serve` in a process of its own, and a client that times its streams.

Json = dict[str, Any]


@dataclass
class TimedReply:
    status: int
    """500 for a stream that ended in an error."""
    first: float = 0.0
    last: float = 0.0
    """Seconds from the request to the first chunk, and to the last."""
    thinking: str = ""
    text: str = ""
    calls: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    tokens: int = 0

    @property
    def output(self) -> tuple[str, str, str]:
        return self.thinking, self.text, self.calls

    def read(self, chunk: Json) -> None:
        if "error" in chunk:
            self.status = 500
        for choice in chunk.get("choices", ()):
            delta = choice.get("delta", {})
            self.thinking += delta.get("reasoning_content", "")
            self.text += delta.get("content", "") + choice.get("text", "")
            self.calls += "".join(str(call["function"]) for call in delta.get("tool_calls", ()))
        if usage := chunk.get("usage"):
            self.prompt_tokens, self.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    server: psutil.Process

    async def send(self, body: Json | bytes, *, leave: bool = False) -> TimedReply:
        """With `leave`, it hangs up after the first chunk."""
        path = "completions" if isinstance(body, dict) and "prompt" in body else "chat/completions"
        if isinstance(body, dict):
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            body = json.dumps(streamed | body).encode()
        started = time.perf_counter()
        async with self.session.post(f"/v1/{path}", data=body) as response:
            answer = TimedReply(response.status)
            async for line in response.content:
                if line.startswith(b"data: {"):
                    answer.last = time.perf_counter() - started
                    answer.first = answer.first or answer.last
                    answer.read(json.loads(line.removeprefix(b"data: ")))
                    if leave:
                        response.close()
                        break
        return answer

    async def ask(self, body: Json) -> TimedReply:
        if (answer := await self.send(body)).status != 200:
            raise UserError(f"the server answered {answer.status}; check the site's engine.serve")
        return answer


@asynccontextmanager
async def served(folder: Path, compute: Compute, *options: str) -> AsyncIterator[Client]:
    with tempfile.TemporaryDirectory(prefix="k3-bench-") as scratch:
        site = Path(scratch, "site.yaml")
        site.write_text(yaml.safe_dump({"compute": compute.model_dump(mode="json")}))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from k3.cli.main import main; main()", "serve", str(folder)),
            *("--site", str(site), "--port", "0", "--api-key", "bench", *options),
            stdout=asyncio.subprocess.PIPE,
        )
        assert process.stdout
        try:
            while not (url := re.search(rb"(http://\S+)/v1", await process.stdout.readline())):
                if process.stdout.at_eof():
                    raise UserError(f"`k3 serve {folder}` did not start")
            async with aiohttp.ClientSession(
                url[1].decode(), headers={"Authorization": "Bearer bench"}
            ) as session:
                yield Client(session, psutil.Process(process.pid))
        finally:
            if process.returncode is None:
                process.terminate()
            await process.communicate()


# The questions that the serving benchmark asks, and a small model that can answer them.

STEPS, DRAFT_STEPS, BATCH, UNROLL = 100, 50, 4, 4


@dataclass(frozen=True)
class Query:
    messages: list[Message]
    tools: tuple[Tool, ...]
    answer: Message


def questions(split: Split, count: int) -> list[Query]:
    """The first turns of `nano`'s general and agent tasks, in turn."""
    tasks, found = load_recipe("nano").tasks, []
    sources = [draw(tasks.of(domain).envs[0], split, Random(0)) for domain in ("general", "agent")]
    for index in range(count):
        env, messages = (problem := next(sources[index % 2])).start()
        with env:
            found.append(Query(messages, env.tools, env.demonstrate(problem.content, "long")[0]))
    return found


def train_stand_in(folder: Path, compute: Compute) -> None:
    """A release of `smoke`'s shape, in seconds. It learns the form of an answer, not the sums."""
    compute = compute.alone
    config = load_recipe("smoke").shape.model_copy(update={"vision": None})
    lessons = questions("train", STEPS * BATCH)
    turns = [([*lesson.messages, lesson.answer], lesson.tools) for lesson in lessons]
    pieces = [p for said, tools in turns for p in text_pieces(said, tools=tools, bodies="short")]
    chat = ChatFormat(train_tokenizer(pieces, config.vocab_size), "short")
    texts = [chat.render(said, tools=tools, prompt=False) for said, tools in turns]
    examples = [Example(text.tokens, np.array(text.mask[1:], np.float32)) for text in texts]

    model = K3(config)
    initialize(model, 0)
    model.to(prepare(compute)).quantize(Quantization(True, True))

    def fit(objective: NextToken | Acceptance, steps: int) -> None:
        learner = Learner(model, OptimizerConfig(lr=1e-2, weight_decay=0), steps, compute)
        for step in range(steps):
            learner.step(objective, examples[step * BATCH : (step + 1) * BATCH])

    fit(NextToken(mtp_weight=0.3), STEPS)
    assert model.mtp
    model.mtp.add_fusion()
    model.requires_grad_(False)
    model.mtp.requires_grad_(True)
    fit(Acceptance(UNROLL), DRAFT_STEPS)
    checkpoint.save(model, folder, packed=True)
    chat.save(folder)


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
            train_stand_in(folder := Path(scratch, "model"), compute)
        # The load's questions and documents are made for a K3.
        if not hub.is_published(folder):
            yield from asyncio.run(_measure(folder, compute))
        if not importlib.util.find_spec("llama_cpp"):
            print("llama-cpp-python is not installed, so there is no race with llama.cpp")
            return
        from k3.cli.benchmarks.llama import race
        from k3.infer.llama import is_optimised

        if is_optimised():
            yield from race(folder, compute, Path(scratch))
        else:
            print(
                "this llama.cpp was built without optimisation, as `make test-real` builds it, so "
                "there is no race with it; `pip install --force-reinstall --no-cache-dir --no-deps "
                f"llama-cpp-python=={gguf.VERSION}` builds it as it ships"
            )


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


def _same(name: str, pairs: Sequence[Sequence[TimedReply]]) -> Ratio:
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

    def sample(side: Client, seed: int) -> Awaitable[TimedReply]:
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
