"""`CausalLM`, and Kimi K3 written for one device. `k3.model.hf` has the published models."""

from k3.model.cache import Cache
from k3.model.causal import CausalLM, Output
from k3.model.k3 import K3
from k3.model.moe import Quantization

__all__ = ["K3", "Cache", "CausalLM", "Output", "Quantization"]
