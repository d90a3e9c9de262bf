"""A model with a part that the official code lacks. Its config.json has a model type of its own,
so that no other tool takes it for K3 and computes something else."""

import importlib.util
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from k3.checkpoint.schema import Settings, Usage
from k3.config.model import ModelConfig
from k3.errors import UserError

MODEL_TYPE = "k3_variant"


class Variant(BaseModel):
    model_type: Literal["k3_variant"] = "k3_variant"
    model: ModelConfig
    packed: bool
    k3: Settings
    usage: Usage


def refuse_bundled_code(model: ModelConfig, path: Path) -> None:
    """A checkpoint may name a layer that the user has installed, but never brings its own."""
    for named in filter(None, (model.attention, model.mlp)):
        top = named.partition(":")[0].partition(".")[0]
        if top in sys.stdlib_module_names:
            raise UserError(f"{path}: {named} is no layer")
        spec = importlib.util.find_spec(top)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        if any(p and Path(p).absolute().is_relative_to(path.parent.absolute()) for p in places):
            raise UserError(
                f"{path}: {named} lies in the checkpoint's folder, and k3 runs no code from there"
            )
