"""AWQ: 4-bit integers in groups, with the channels that see large inputs scaled up beforehand.

W X = (W diag(s)) (diag(s)⁻¹ X), and whatever makes X absorbs s⁻¹. With s = mean|X|^α, the α is
chosen that leaves the least error in the outputs. Each group's range is then clipped likewise.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from k3.errors import UserError
from k3.kernels.matmul import linear
from k3.model.hf import TransformersLM
from k3.model.hf_weights import Matrix
from k3.records.batch import Batch

LOWEST, HIGHEST = -8, 7
GROUP_SIZES = (128, 64, 32)
EXPONENTS = [step / 10 for step in range(9)]
CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
SEARCH_ROWS = 256
"""An exponent is judged on about so many of the outputs."""
READERS = {
    "self_attn.v_proj": ("self_attn.o_proj",),
    "mlp.up_proj": ("mlp.down_proj",),
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
"""In a Llama layer: what absorbs s⁻¹, and the projections that read its channels."""


@dataclass(frozen=True)
class Grid:
    """A weight is (code − zero) · scale. Both are [out, groups, 1]; the scales are bf16 values."""

    scale: Tensor
    zero: Tensor

    @classmethod
    def spanning(cls, weight: Tensor, size: int, clip: Tensor | float = 1.0) -> "Grid":
        low, high = weight.unflatten(1, (-1, size)).aminmax(dim=2, keepdim=True)
        low, high = low.clamp(max=0) * clip, high.clamp(min=0) * clip
        scale = ((high - low) / (HIGHEST - LOWEST)).clamp(min=1e-8).bfloat16().float()
        return cls(scale, (LOWEST - low / scale).round().clamp(LOWEST, HIGHEST))

    def round(self, weight: Tensor) -> Tensor:
        steps: Tensor = (weight.unflatten(1, (self.scale.shape[1], -1)) / self.scale).round_()
        return steps.clamp_(LOWEST - self.zero, HIGHEST - self.zero).mul_(self.scale).flatten(1)


def group_size(matrices: Sequence[Matrix]) -> int:
    """The largest that fits. It also refuses a model whose layers are not Llama's."""
    known = {name for readers in READERS.values() for name in readers}
    found = {".".join(matrix.name.split(".")[-3:-1]) for matrix in matrices}
    if found != known:
        odd = "has " + min(found - known) if found - known else "lacks " + min(known - found)
        raise UserError(f"AWQ knows the dense layers of Llama's family, and this model {odd}")
    for size in GROUP_SIZES:
        if not any(matrix.shape[1] % size for matrix in matrices):
            return size
    raise UserError(f"AWQ needs every projection's inputs in multiples of {GROUP_SIZES[-1]}")


@torch.no_grad()
def round_to_nearest(model: TransformersLM) -> dict[str, Grid]:
    """AWQ's baseline."""
    size = group_size(model.matrices)
    return _round(model, {m.name: Grid.spanning(m.original, size) for m in model.matrices})


@torch.no_grad()
def calibrate(model: TransformersLM, sequences: Sequence[Sequence[int]]) -> dict[str, Grid]:
    """Leaves the projections on the grids that it returns by name."""
    size, inputs, blocks = group_size(model.matrices), dict[nn.Module, Tensor](), {}

    def record(owner: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs[owner] = args[0].flatten(0, -2)

    def scale_layer(layer: nn.Module, *_: object) -> None:
        blocks.update(_scale_layer(layer, inputs, size))
        inputs.clear()

    probe = torch.tensor([sequences[0][:16]], device=model.device)
    before = model.logits(probe)
    with ExitStack() as hooks:
        for matrix in model.matrices:
            hooks.enter_context(matrix.owner.register_forward_pre_hook(record))
        for layer in model.layers:
            hooks.enter_context(layer.register_forward_hook(scale_layer))
        model(Batch.of(sorted(map(list, sequences))).to(model.device))
    if not (model.logits(probe) - before).norm() <= 1e-2 * before.norm():
        raise UserError("AWQ's scales change this model's outputs: its norms are not Llama's")
    grids = {}
    for matrix in model.matrices:
        # An error in queries and keys passes through a softmax, which squared error does not see.
        if matrix.name.endswith(("q_proj.weight", "k_proj.weight")):
            grids[matrix.name] = Grid.spanning(matrix.original, size)
        else:
            grids[matrix.name] = _clipped(matrix.original, blocks[matrix.owner])
    return _round(model, grids)


def _round(model: TransformersLM, grids: dict[str, Grid]) -> dict[str, Grid]:
    """A runtime unpacks to its scales' type, so all weights end as bf16 values."""
    for name, weight in model.module.named_parameters():
        weight.copy_((grids[name].round(weight) if name in grids else weight).bfloat16())
    return grids


def _scale_layer(layer: Any, inputs: dict[nn.Module, Tensor], size: int) -> dict[nn.Module, Tensor]:
    """Returns each projection's XᵀX within its groups, after scaling: [groups, size, size]."""
    blocks = {}
    for name, paths in READERS.items():
        if not hasattr(layer, name.partition(".")[0]):
            raise UserError(f"AWQ knows the layers of Llama's family, and this model lacks {name}")
        maker, readers = layer.get_submodule(name), [layer.get_submodule(path) for path in paths]
        x, channels = inputs[readers[0]], len(maker.weight)
        # With grouped queries, several heads read one value head's channels.
        head = layer.self_attn.head_dim if name == "self_attn.v_proj" else channels
        shared = x.abs().mean(0).view(channels // head, -1, head).mean(1, keepdim=True)
        magnitudes = shared.expand(-1, x.shape[1] // channels, -1).flatten()
        columns = x.T.contiguous()
        hessian = linear(columns, columns)
        scales = _best_scales(torch.cat([r.weight for r in readers]), hessian, magnitudes, size)
        absorbed = scales.view(channels // head, -1, head)[:, 0].flatten()
        for weight in maker.parameters():
            weight /= absorbed.view(-1, *[1] * (weight.dim() - 1))
        scaled = (hessian / scales / scales[:, None]).view(len(scales) // size, size, -1, size)
        for reader in readers:
            reader.weight *= scales
            blocks[reader] = scaled.diagonal(dim1=0, dim2=2).permute(2, 0, 1).clone()
    return blocks


def _best_scales(weight: Tensor, hessian: Tensor, magnitudes: Tensor, size: int) -> Tensor:
    rows = weight[:: max(1, len(weight) // SEARCH_ROWS)]

    def error(scales: Tensor) -> float:
        scaled = rows * scales
        change = Grid.spanning(scaled, size).round(scaled) / scales - rows
        return float((linear(change, hessian) * change).sum())

    powers = (magnitudes.clamp(min=1e-4) ** exponent for exponent in EXPONENTS)
    return min((power / (power.max() * power.min()).sqrt() for power in powers), key=error)


def _clipped(weight: Tensor, blocks: Tensor) -> Grid:
    size, errors = blocks.shape[1], []
    for clip in CLIPS:
        change = Grid.spanning(weight, size, clip).round(weight) - weight
        change = change.unflatten(1, (-1, size)).transpose(0, 1)
        errors.append((change @ blocks * change).sum(2).T)
    best = torch.stack(errors).min(0).indices
    return Grid.spanning(weight, size, weight.new_tensor(CLIPS)[best, None])
