"""Checkpoints in the official Hugging Face layout, which every model artifact uses."""

from k3.checkpoint.description import read_config
from k3.checkpoint.read import load, load_frozen
from k3.checkpoint.write import convert, save

__all__ = ["convert", "load", "load_frozen", "read_config", "save"]
