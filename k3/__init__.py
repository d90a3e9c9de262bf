"""Kimi K3's whole life as one declarative pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING

from k3 import auto_classes

if TYPE_CHECKING:
    from k3.model import CausalLM

auto_classes.install()


def load(folder: str | Path) -> "CausalLM":
    """The model in an artifact, in a checkpoint or under a Hub name, in eval mode."""
    from k3 import checkpoint  # Imported late, so that `import k3` does not import torch.

    return checkpoint.load(folder)
