"""Opens the engine that a site names."""

from pathlib import Path

from k3 import checkpoint
from k3.checkpoint import hub
from k3.checkpoint.description import read_description
from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.infer.vllm import VLLMEngine
from k3.model import CausalLM, eagle
from k3.model.device import prepare


def open_engine(model: CausalLM, compute: Compute, draft_tokens: int = 0) -> Engine:
    """With `draft_tokens`, the model's draft proposes that many for each pass."""
    if compute.engine.name == "vllm":
        return VLLMEngine(model, compute, draft_tokens)
    return BuiltinEngine(model, compute, draft_tokens)


def open_served(folder: Path, compute: Compute, *, draft: bool = True) -> Engine:
    """Tuned for latency. It speculates if `draft` is set and the model's draft was trained."""
    tokens = compute.engine.serve.draft_tokens if draft and has_draft(folder) else 0
    if compute.engine.name == "vllm":
        return VLLMEngine(folder, compute, tokens, serving=True)
    packed = not hub.is_published(folder) and read_description(folder).packed
    model = checkpoint.load(folder, prepare(compute), keep_packed=packed)
    engine = BuiltinEngine(model, compute, tokens, serving=True)
    engine.wake()
    return engine


def has_draft(folder: Path) -> bool:
    """Whether the `draft` stage trained one for the model in this folder."""
    if hub.is_published(folder):
        return eagle.has_draft(folder)
    return read_description(folder).settings.draft_fusion
