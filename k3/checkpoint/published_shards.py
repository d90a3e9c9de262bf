"""A `transformers` model's weights, a layer at a time, for ranks that never hold them all.

A checkpoint may name and lay out its tensors unlike the module does, as with fused experts. The
library's own conversions go between the two.
"""

from collections.abc import Iterable, Iterator
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.initialization import no_init_weights
from transformers.modeling_utils import LoadStateDictConfig

from k3.checkpoint.shards import layer_of
from k3.model import CausalLM
from k3.model.hf import TransformersLM
from k3.model.parallel.fsdp import local


def own_sections(model: CausalLM, *, rounded: bool) -> Iterator[Iterable[tuple[str, Tensor]]]:
    """Each layer as it is stored, for one rank after the other. The ranks read in step."""
    assert isinstance(model, TransformersLM)
    world, tied, turns = model.mesh.world, model.module.all_tied_weights_keys, count()
    world.wait()
    weights = model.plain_weights(rounded=rounded)
    for _, section in groupby(weights, lambda pair: layer_of(pair[0])):
        mine = next(turns) % world.size == world.rank
        state = {name: tensor for name, tensor in section if mine and name not in tied}
        yield revert_weight_conversion(model.module, state).items()


def receive(model: CausalLM, tensors: Iterable[tuple[str, Any]]) -> list[str]:
    """From tensors or safetensors' slices, a layer's together. Returns what did not fit.

    The library replaces a module's weights, so it loads into a twin, from which they are copied.
    """
    assert isinstance(model, TransformersLM)
    state = model.plain_state()
    with torch.device("meta"), no_init_weights():
        twin = type(model.module)(model.module.config)
    for name, tensor in state.items():
        _put(twin, name, tensor)
    conversions: Any = get_model_conversion_mapping(twin)
    options = LoadStateDictConfig(device_map={"": model.device}, weight_mapping=conversions)
    faults, lacking = [], {id(tensor): name for name, tensor in state.items()}
    for _, section in groupby(tensors, lambda pair: layer_of(pair[0])):
        report, _ = convert_and_load_state_dict_in_model(twin, dict(section), options)
        misshapen = {name for name, *_ in report.mismatched_keys}
        faults += [f"misshapen {name}" for name in sorted(misshapen)]
        for name in state.keys() - report.missing_keys:
            local(state[name]).copy_(local(getattr(*_owner(twin, name))))
            _put(twin, name, state[name])
            lacking.pop(id(state[name]), None)
    return [f"missing {name}" for name in sorted(lacking.values())] + faults


def _owner(module: PreTrainedModel, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def _put(module: PreTrainedModel, name: str, tensor: Tensor) -> None:
    setattr(*_owner(module, name), tensor)
