"""Makes the Auto classes of `transformers` know K3, without importing that library or torch.

Each registration waits until the module that it concerns has been imported by someone else. The
library has no entry points for that, and importing it here would add seconds to every command.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

REGISTRATIONS = {
    "transformers.models.auto.configuration_auto": "claim_kimi_k3",
    "transformers.models.kimi_linear.configuration_kimi_linear": "share_kimi_linear",
}


def _register(module: ModuleType) -> None:
    configs = importlib.import_module("k3.checkpoint.huggingface.config")
    getattr(configs, REGISTRATIONS[module.__name__])(module)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in REGISTRATIONS else None
        if spec and spec.origin:
            spec.loader = _RegisteringLoader(name, spec.origin)
        return spec


def install() -> None:
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name in REGISTRATIONS.keys() & sys.modules.keys():
        _register(sys.modules[name])
