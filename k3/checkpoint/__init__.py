"""Models in folders: K3 in its official layout, and published models in `transformers`' own.

The functions are imported as they are first used, so that `k3.checkpoint.hub` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3.checkpoint.description import read_config
    from k3.checkpoint.read import load, load_frozen
    from k3.checkpoint.write import convert, export, save

__all__ = ["convert", "export", "load", "load_frozen", "read_config", "save"]

_HOMES = {"read_config": "description", "load": "read", "load_frozen": "read"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'write')}"), name)
