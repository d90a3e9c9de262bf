"""Opens the engine that a site names."""

from pathlib import Path

from k3 import checkpoint
from k3.checkpoint.description import read_description
from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.infer.vllm import VLLMEngine
from k3.model import K3
from k3.model.device import prepare


def open_engine(model: K3, compute: Compute, draft_tokens: int = 0) -> Engine:
    """With `draft_tokens`, the model's MTP layer proposes that many for each pass."""
    if compute.engine.name == "vllm":
        return VLLMEngine(model, compute, draft_tokens)
    return BuiltinEngine(model, compute, draft_tokens)


def open_served(folder: Path, compute: Compute, *, draft: bool = True) -> Engine:
    """Tuned for latency. It speculates if `draft` is set and the model's draft was trained."""
    description = read_description(folder)
    tokens = compute.engine.serve.draft_tokens if draft and description.settings.draft_fusion else 0
    if compute.engine.name == "vllm":
        return VLLMEngine(folder, compute, tokens, serving=True)
    model = checkpoint.load(folder, prepare(compute), keep_packed=description.packed)
    return BuiltinEngine(model, compute, tokens, serving=True)
