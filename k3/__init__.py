"""Kimi K3's whole life as one declarative pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def load(folder: str | Path) -> "nn.Module":
    """The model in an artifact or an official-format checkpoint, in eval mode."""
    from k3 import checkpoint  # Imported late, so that `import k3` does not import torch.

    return checkpoint.load(Path(folder))
