"""Kimi K3's whole life as one declarative pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3 import auto_classes

if TYPE_CHECKING:
    from k3.model import CausalLM
    from k3.pipeline.api import RunResult

auto_classes.install()

# The imports below come late, so that `import k3` imports neither torch nor MLflow.


def run(
    recipe: str | Path | Mapping[str, Any],
    site: str | Path | Mapping[str, Any] | None = None,
    sets: Iterable[str] | Mapping[str, Any] = (),
    *,
    until: str = "release",
    reuse: Sequence[str] = (),
) -> "RunResult":
    """Runs a recipe, as `k3 run` does. A dictionary may hold functions and classes themselves."""
    from k3 import local  # noqa: F401
    from k3.pipeline import api

    return api.run(recipe, site, sets, until, reuse)


def load(folder: str | Path) -> "CausalLM":
    """The model in a folder, of a stage of the latest run, or under a Hub name, in eval mode.

    `model.generate(prompt)` answers a text or a list of messages.
    """
    from k3 import checkpoint, local  # noqa: F401
    from k3.infer.generation import generate

    if isinstance(folder, str) and not Path(folder).expanduser().exists():
        from k3.config import load_site
        from k3.pipeline.models import find_model, model_folder
        from k3.records.store import Store

        store = Store(load_site().store_url)
        folder = model_folder(store, find_model(store, folder))
    model = checkpoint.load(folder)
    vars(model)["generate"] = partial(generate, model, Path(folder).expanduser().resolve())
    return model
