"""The built-in engine against llama.cpp, on one model's weights. `k3 bench serve` runs it.

Both run in this process on one thread, and are timed in CPU seconds. Each reads the same prompts
and writes as many tokens, greedily, with no prefix cache.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import gguf, hub
from k3.cli.benchmarks.ratio import Ratio
from k3.cli.benchmarks.serve import questions
from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.infer.llama import LlamaCpp, write_q4_0
from k3.infer.site import has_draft, open_served
from k3.infer.target import Target
from k3.model.device import autocast
from k3.pipeline.proof import Comparison, Dialogue, divergence
from k3.records.batch import Batch

STREAMS, SINGLES, REPLY, CONTEXT = 32, 4, 48, 1024
ROUNDS, SECONDS = 3, 5.0
"""The sides take turns for at least so many rounds and so long. Each one's best round counts."""


def race(folder: Path, compute: Compute, scratch: Path) -> Iterator[Ratio]:
    chat = load_renderer(folder)
    asked = [Dialogue(tuple(q.messages)) for q in questions("test", 2 * STREAMS) if not q.tools]
    prompts = [chat.render(dialogue.messages).tokens for dialogue in asked[:STREAMS]]
    off = {"name": "builtin", "prefix_cache_mb": 0, "host_pool_mb": 0}
    # As llama.cpp does beside quantized weights. k3 has no such products for K3.
    serve = compute.engine.serve.model_copy(update={"int8": hub.is_published(folder)})
    engine = compute.engine.model_copy(update={**off, "serve": serve})
    compute = compute.model_copy(update={"engine": engine, "device": "cpu"})
    files, ours = _files(folder, scratch), open_served(folder, compute)
    assert isinstance(ours, BuiltinEngine)
    kls = _divergences(Comparison.of(checkpoint.load(folder), chat, asked), ours, files)

    def generate(some: Sequence[list[int]]) -> list[int]:
        requests = [Request(prompt, REPLY) for prompt in some]
        replies = ours.generate(requests, Sampling(chat.stop_ids, temperature=0))
        return [len(reply.tokens) for reply in replies]

    one = f"one stream {'with' if has_draft(folder) else 'without'} a draft"
    loads = [(f"{STREAMS} streams", [prompts], 1.5), (one, [[p] for p in prompts[:SINGLES]], 1.0)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for title, batches, target in loads:
            lengths = list(map(generate, batches))
            seconds = _best_seconds(generate, files, batches, lengths)
            tokens, read = sum(map(sum, lengths)), [len(p) for batch in batches for p in batch]
            sides = (
                f"{side} {tokens / own:,.0f} (KL {kls[side]:.2g})" for side, own in seconds.items()
            )
            detail = f"tokens a CPU second: {', '.join(sides)}; "
            detail += f"a request reads {fmean(read):.0f} and writes {tokens / len(read):.0f}"
            ratio = min(seconds[name] for name in files) / seconds["k3"]
            yield Ratio(f"against llama.cpp: {title}", ratio, target, detail)
    finally:
        torch.set_num_threads(threads)


def _divergences(
    comparison: Comparison, ours: BuiltinEngine, files: Mapping[str, Path]
) -> dict[str, float]:
    """Each side's KL from the model as it was trained, in fp32."""
    target, rows = Target(ours.model, drafting=False), []
    with torch.no_grad(), target.held(ours.compute, serving=True), autocast(ours.compute):
        for prompt, reply in zip(comparison.prompts, comparison.replies, strict=True):
            target.cache = target.new_cache(1)
            hidden = target.feed(np.array([0]), Batch.of([prompt + reply[:-1]]))
            rows.append(target.logits(hidden[len(prompt) - 1 :]))
    kls = {"k3": divergence(comparison.source, torch.cat(rows))}
    for name, path in files.items():
        with LlamaCpp(path, CONTEXT) as theirs:
            kls[name] = divergence(comparison.source, comparison.in_runtime(theirs))
    return kls


def _best_seconds(
    generate: Callable[[Sequence[list[int]]], object],
    files: Mapping[str, Path],
    batches: Sequence[Sequence[list[int]]],
    lengths: Sequence[list[int]],
) -> dict[str, float]:
    """Several streams run in both of llama.cpp's kinds of KV cache, and the faster counts."""
    streams, context = len(batches[0]), max(len(p) for batch in batches for p in batch) + REPLY
    works: list[tuple[str, Callable[[], object]]] = [("k3", lambda: list(map(generate, batches)))]
    with ExitStack() as stack:
        for (name, path), unified in product(files.items(), {False, streams > 1}):
            theirs = stack.enter_context(
                LlamaCpp(path, context, sequences=streams, unified=unified)
            )
            works.append((name, partial(_decode, theirs, batches, lengths)))
        best, rounds, first = dict.fromkeys(["k3", *files], math.inf), 0, time.process_time()
        while (rounds := rounds + 1) <= ROUNDS or time.process_time() < first + SECONDS:
            for side, work in works:
                started = time.process_time()
                work()
                best[side] = min(best[side], time.process_time() - started)
    return best


def _decode(
    theirs: LlamaCpp, batches: Sequence[Sequence[list[int]]], lengths: Sequence[list[int]]
) -> None:
    for prompts, own in zip(batches, lengths, strict=True):
        theirs.greedy(prompts, own)


def _files(folder: Path, scratch: Path) -> dict[str, Path]:
    """The export that keeps MXFP4 exact, and the type that llama.cpp has most kernels for."""
    (unpacked := scratch / "unpacked").mkdir()
    converter = gguf.Converter(folder, unpacked, load_renderer(folder))
    exact, q8, q4 = (scratch / f"{name}.gguf" for name in ("f32", "q8_0", "q4_0"))
    converter.write(exact, "f32", "bench", packed=False)
    converter.write(q8, "q8_0", "bench")
    write_q4_0(exact, q4)
    return {"MXFP4 and Q8_0" if converter.mxfp4 else "Q8_0": q8, "Q4_0": q4}
