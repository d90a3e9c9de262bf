"""A step's rollouts from a published model: the built-in engine against `generate`."""

from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from k3 import checkpoint
from k3.chat import load_renderer
from k3.cli.benchmarks.grpo import MAX_TOKENS, SAMPLES, prompt_ids, published_folder
from k3.cli.benchmarks.ratio import Ratio, fastest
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

    seconds = fastest({"k3": ours, "generate": generate}, steps)
    rates = {name: written[name] / seconds[name] for name in seconds}
    detail = "; ".join(f"{name}: {written[name]} tokens in {seconds[name]:.3g} s" for name in rates)
    yield Ratio(
        f"{len(prompts)} rollouts against generate", rates["k3"] / rates["generate"], 2, detail
    )
