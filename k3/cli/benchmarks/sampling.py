"""A step's rollouts from a published model: the built-in engine against `generate`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from k3 import checkpoint
from k3.chat import load_renderer
from k3.cli.benchmarks.grpo import (
    MAX_TOKENS,
    SAMPLES,
    Timing,
    prompt_ids,
    published_folder,
    speed_ups,
    timed,
)
from k3.cli.benchmarks.ratio import Ratio
from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model.device import autocast, prepare


def measure(compute: Compute, model: Path | None = None, steps: int = 2) -> Iterator[Ratio]:
    """Each side's best of `steps` rounds, at temperature 1 over the whole vocabulary."""
    folder, device = published_folder(model), prepare(compute)
    prompts = [prompt for prompt in prompt_ids(folder, 1) for _ in range(SAMPLES)]
    stops, written = sorted(load_renderer(folder).stop_ids), {}
    engine = BuiltinEngine(checkpoint.load(folder, device), compute)
    baseline = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    baseline.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=MAX_TOKENS,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=device)

    def ours() -> None:
        done = engine.generate([Request(p, MAX_TOKENS) for p in prompts], Sampling(stops))
        engine.sleep()  # As between two steps of RL: no cache outlives a round.
        written["k3"] = sum(len(completion.tokens) for completion in done)

    def generate() -> None:
        torch.manual_seed(0)
        with autocast(compute):
            replies = baseline.generate(padded.clamp(min=0), attention_mask=padded >= 0)[:, width:]
        ended = torch.isin(replies, replies.new_tensor(stops)).long()
        written["generate"] = int((ended.cumsum(1) == ended).sum())

    works = {"k3": ours, "generate": generate}
    rounds = [{name: timed(work, compute) for name, work in works.items()} for _ in range(steps)]
    best = {name: Timing(*map(min, zip(*(r[name] for r in rounds), strict=True))) for name in works}
    detail = "; ".join(f"{name}: {written[name]} tokens in {best[name]}" for name in works)
    fast, slow = (Timing(*(part / written[name] for part in best[name])) for name in works)
    yield from speed_ups(
        f"{len(prompts)} rollouts against generate", fast, slow, 2, detail, compute
    )
