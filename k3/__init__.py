"""Kimi K3's whole life as one declarative pipeline."""

from pathlib import Path
from typing import TYPE_CHECKING

from k3 import auto_classes

if TYPE_CHECKING:
    from k3.model import K3

auto_classes.install()


def load(folder: str | Path) -> "K3":
    """The model in an artifact or an official-format checkpoint, in eval mode."""
    from k3 import checkpoint  # Imported late, so that `import k3` does not import torch.

    return checkpoint.load(Path(folder))
