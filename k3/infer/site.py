"""Opens the engine that a site names."""

from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.model import K3


def open_engine(model: K3, compute: Compute, draft_tokens: int = 0) -> Engine:
    """With `draft_tokens`, the model's MTP layer proposes that many for each pass."""
    return BuiltinEngine(model, compute, draft_tokens)
