"""ZeRO-3, by PyTorch's FSDP2: each rank keeps a run of the rows of every layer's matrices.

A layer is gathered for as long as it computes. Between passes a sharded weight is a `DTensor`. The
embedding, the head, the vectors and the adapters are used outside the layers' passes or need all of
fp32, so they stay whole, under ZeRO-1.
"""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from k3.errors import UserError
from k3.model.parallel.mesh import RankGroup

OLDEST_TORCH = "2.13"
"""The first that gathers packed weights, and looks into dataclasses for gradients."""


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "device_mesh")  # Importing `DTensor` would slow every command's start.


def local(weight: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor that shares their memory."""
    if is_sharded(weight):
        with torch.no_grad():
            weight = cast(Any, weight).to_local()
    return weight.detach()


def whole(weight: Tensor) -> Tensor:
    """In the master's precision. If it is sharded, all ranks that hold a part ask together."""
    weight = weight.detach()
    return cast(Any, weight).full_tensor() if is_sharded(weight) else weight


def rows_by_rank(weight: Tensor) -> list[range]:
    """Of a sharded weight. The last ranks may have fewer rows, or none."""
    ranks, rows = cast(Any, weight).device_mesh.size(), range(len(weight))
    each = -(-len(weight) // ranks)
    return [rows[rank * each : (rank + 1) * each] for rank in range(ranks)]


def own_rows(weight: Tensor) -> range:
    if not is_sharded(weight):
        return range(len(weight))
    rank: int = cast(Any, weight).device_mesh.get_local_rank()
    return rows_by_rank(weight)[rank]


def own_part(weight: Tensor, values: Tensor) -> Tensor:
    """Of values with a row for each of the weight's, those that go with `local(weight)`."""
    if not is_sharded(weight):
        return values
    rows = own_rows(weight)
    return values[rows.start : rows.stop]


def assign(weight: Tensor, values: Tensor) -> None:
    """Gives a weight, sharded or not, its part of the whole values."""
    local(weight).copy_(own_part(weight, values))


@dataclass(frozen=True)
class Unit:
    """Weights that are gathered together, whenever their module is called."""

    module: nn.Module
    weights: Collection[nn.Parameter]
    ranks: RankGroup
    bf16: bool
    """Whether they are gathered in bf16. Gradients are summed in fp32 either way."""
    experts: "Unit | None" = None
    """Within the module, with ranks and a precision of their own."""


def shard(root: nn.Module, layers: Sequence[Unit], device: torch.device) -> None:
    """On the meta device. The root's `forward` calls the layers in this order."""
    if torch.__version__ < OLDEST_TORCH:
        raise UserError(
            f"sharded weights need PyTorch {OLDEST_TORCH}, and this is {torch.__version__}"
        )
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # A layer hands on the finished AttnRes blocks as they came, and nothing writes into them.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(.*\) returned a view tensor")
    half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    units = [unit for layer in layers for unit in (layer.experts, layer) if unit]
    meshes = {u.ranks: DeviceMesh.from_group(cast(Any, u.ranks.handle), device.type) for u in units}
    for unit in units:
        module = fully_shard(
            unit.module,
            mesh=meshes[unit.ranks],
            reshard_after_forward=True,
            mp_policy=half if unit.bf16 else MixedPrecisionPolicy(),
            ignored_params=set(unit.module.parameters()) - set(unit.weights),
        )
        # Only the learner divides, by the count of the whole step.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    every = fully_shard(root, mesh=meshes[layers[0].ranks], ignored_params=set(root.parameters()))
    every.set_reduce_scatter_unused_params(True)
    for layer, following in zip(layers, [*layers[1:], None], strict=True):
        ahead = [unit.module for unit in (layer.experts, following) if unit]
        layer.module.register_forward_pre_hook(partial(_prefetch, ahead))


def _prefetch(modules: Sequence[Any], *_: object) -> None:
    """FSDP2's own prefetching overlaps only where there are streams, and so not over gloo."""
    for module in modules:
        module.unshard(async_op=True)


def warm_up(root: nn.Module) -> None:
    """Gathers each unit once. Buffers that were first made under `inference_mode` cannot train."""
    from torch.distributed.fsdp import FSDPModule

    for module in root.modules():
        if isinstance(module, FSDPModule) and module is not root:
            module.unshard()
            module.reshard()


def end_passes(root: Any, module: nn.Module) -> None:
    """FSDP2 waits for a backward pass to tidy up. None follows inference, or a call that failed."""

    def tidy(_: nn.Module, __: object, output: object) -> None:
        if output is None or not torch.is_grad_enabled():
            root.reset_iter_state()

    module.register_forward_hook(tidy, always_call=True)
