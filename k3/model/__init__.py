"""Kimi K3, written for one device."""

from k3.model.cache import Cache
from k3.model.k3 import K3, Output
from k3.model.moe import Quantization

__all__ = ["K3", "Cache", "Output", "Quantization"]
