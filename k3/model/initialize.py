"""Initial weights, each drawn from a seed and its own name, so that any sharding agrees."""

import math

import torch
from torch import Tensor, nn

from k3.model.parallel.fsdp import assign, local, own_rows
from k3.seeds import derive


def allocate(module: nn.Module, device: str | torch.device) -> None:
    """Gives a module on the meta device its memory. Its buffers are zero, its weights unset."""
    state = {name: torch.empty_like(t, device=device) for name, t in module.named_parameters()}
    state |= {name: torch.zeros_like(t, device=device) for name, t in module.named_buffers()}
    module.load_state_dict(state, assign=True)


@torch.no_grad()
def initialize(module: nn.Module, seed: int, first_expert: int = 0) -> None:
    """`first_expert` is where the module's run of the routed experts starts."""
    for name, parameter in module.named_parameters():
        generator = torch.Generator().manual_seed(derive(seed, name))
        if ".experts." not in name:
            assign(parameter, _initial(name, parameter.shape, generator))
            continue
        own = local(parameter)
        for expert in range(-first_expert - own_rows(parameter).start, len(own)):
            drawn = _initial(name, parameter.shape[1:], generator)
            if expert >= 0:
                own[expert] = drawn


def _initial(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if name.endswith("dt_bias"):
        dt = torch.empty(shape).uniform_(math.log(0.001), math.log(0.1), generator=generator).exp()
        return dt.expm1().log()
    # Zero queries make every AttnRes mix start as a plain average.
    if name.endswith(("A_log", "res_proj.weight", ".bias")):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.ones(shape)
    fan_in = math.prod(shape[1:]) if len(shape) == 4 else shape[-1]
    return torch.randn(shape, generator=generator) / math.sqrt(3 * fan_in)
