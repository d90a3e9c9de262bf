"""Checkpoints in the official Hugging Face layout, which every model artifact uses."""

from k3.checkpoint.description import read_config
from k3.checkpoint.read import load
from k3.checkpoint.write import convert, save

__all__ = ["convert", "load", "read_config", "save"]
