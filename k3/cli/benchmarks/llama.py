"""The built-in engine against llama.cpp, on one model's weights. `k3 bench serve` runs it.

Both run in this process on one thread, and are timed in CPU seconds. Each reads the same prompts
and writes as many tokens, greedily, with no prefix cache.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import gguf
from k3.cli.benchmarks.ratio import Ratio
from k3.cli.benchmarks.serve import questions
from k3.config.compute import Compute
from k3.infer.engine import Request, Sampling
from k3.infer.llama import LlamaCpp, write_q4_0
from k3.infer.site import has_draft, open_served
from k3.pipeline.proof import Comparison, Dialogue, divergence

STREAMS, SINGLES, REPLY, CONTEXT = 32, 4, 48, 1024


def race(folder: Path, compute: Compute, scratch: Path) -> Iterator[Ratio]:
    chat = load_renderer(folder)
    asked = [Dialogue(tuple(q.messages)) for q in questions("test", 2 * STREAMS) if not q.tools]
    prompts = [chat.render(dialogue.messages).tokens for dialogue in asked[:STREAMS]]
    files = _files(folder, scratch)
    comparison = Comparison.of(checkpoint.load(folder), chat, asked)
    off = {"name": "builtin", "prefix_cache_mb": 0, "host_pool_mb": 0}
    engine = compute.engine.model_copy(update=off)
    ours = open_served(folder, compute.model_copy(update={"engine": engine, "device": "cpu"}))

    def generate(some: Sequence[list[int]]) -> list[int]:
        requests = [Request(prompt, REPLY) for prompt in some]
        replies = ours.generate(requests, Sampling(chat.stop_ids, temperature=0))
        return [len(reply.tokens) for reply in replies]

    kls = {}
    for name, path in files.items():
        with LlamaCpp(path, CONTEXT) as theirs:
            kls[name] = divergence(comparison.source, comparison.in_runtime(theirs))
    one = f"one stream {'with' if has_draft(folder) else 'without'} a draft"
    loads = [(f"{STREAMS} streams", [prompts], 1.5), (one, [[p] for p in prompts[:SINGLES]], 1.0)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        generate(prompts[:1])
        for title, batches, target in loads:
            lengths: list[list[int]] = []
            seconds = {"k3": _cpu_seconds(partial(lengths.extend, map(generate, batches)))}
            for name, path in files.items():
                with LlamaCpp(path, CONTEXT, sequences=len(batches[0])) as theirs:
                    theirs.greedy(prompts[:1], [2])
                    seconds[name] = _cpu_seconds(
                        partial(list, map(theirs.greedy, batches, lengths))
                    )
            tokens = sum(map(sum, lengths))
            rates = [f"{name} {tokens / own:,.0f}" for name, own in seconds.items()]
            detail = f"tokens a CPU second: {', '.join(rates)}; KL from k3: "
            detail += ", ".join(f"{name} {kl:.2g}" for name, kl in kls.items())
            asked_for = [prompt for batch in batches for prompt in batch]
            detail += f"; a request reads {fmean(map(len, asked_for)):.0f} "
            detail += f"and writes {tokens / len(asked_for):.0f}"
            ratio = min(seconds[name] for name in files) / seconds["k3"]
            yield Ratio(f"against llama.cpp: {title}", ratio, target, detail)
    finally:
        torch.set_num_threads(threads)


def _files(folder: Path, scratch: Path) -> dict[str, Path]:
    """The export that keeps MXFP4 exact, and the type that llama.cpp has most kernels for."""
    (unpacked := scratch / "unpacked").mkdir()
    converter = gguf.Converter(folder, unpacked, load_renderer(folder))
    exact, q8, q4 = (scratch / f"{name}.gguf" for name in ("f32", "q8_0", "q4_0"))
    converter.write(exact, "f32", "bench", packed=False)
    converter.write(q8, "q8_0", "bench")
    write_q4_0(exact, q4)
    return {"MXFP4 and Q8_0" if converter.mxfp4 else "Q8_0": q8, "Q4_0": q4}


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started
