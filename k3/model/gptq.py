"""GPTQ for MXFP4: each column's rounding error is made up for by the columns that are still exact.

It minimises ‖(W − Q) X‖² over a matrix's inputs X on calibration text. One forward pass does all:
a matrix is rounded just before it is used, so it sees the errors of those before it.

Ranks all run that pass, and each rounds a share of every matrix's rows, or of its experts.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from k3.errors import UserError
from k3.kernels.matmul import linear
from k3.kernels.mx.reference import BLOCK, E2M1, scale_exponent
from k3.model.hf import TransformersLM
from k3.model.hf_weights import Matrix
from k3.model.parallel.fsdp import assign
from k3.model.parallel.mesh import RankGroup
from k3.records.batch import Batch

DAMPING = 0.1
"""Of the Hessian's median diagonal entry. A few outlying channels would decide its mean."""
LARGEST_NORM = 4.0
"""Of a token's input, over the median. The error in a massive activation cannot be made up for,
and trying would spoil all other tokens."""
LAZY_COLUMNS = 64
"""The later columns take the errors of so many at once, in one product."""
STACK_ELEMENTS = 2**24
"""Of the Hessians of the experts that are rounded together."""


@torch.no_grad()
def calibrate(model: TransformersLM, sequences: Sequence[Sequence[int]]) -> None:
    """Moves the weights that MXFP4 rounds onto its grid, where rounding leaves them as they are."""
    owners: dict[nn.Module, list[Matrix]] = {}
    for matrix in model.rounded_matrices:
        owners.setdefault(matrix.owner, []).append(matrix)

    # In a pass, a sharded matrix is a gathered copy that does not last.
    masters, ranks = {m.name: m.original for m in model.rounded_matrices}, model.mesh.world

    def round_owner(owner: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs = (*args, *kwargs.values())
        match matrices := owners.pop(owner, []):
            case [matrix] if len(matrix.shape) == 2:
                rows = _own(matrix.upright(matrix.original), ranks)
                _round(rows[None], [inputs[0].reshape(-1, matrix.shape[-1])])
                _exchange(matrix.upright(matrix.original), ranks)
            case [up, down]:
                _round_experts(up, down, inputs[0].reshape(-1, up.shape[-1]), inputs[1], ranks)
                for matrix in matrices:
                    _exchange(matrix.original, ranks)
        for matrix in matrices:
            assign(masters[matrix.name], matrix.original)

    check(model.rounded_matrices)
    with ExitStack() as hooks:
        for owner in owners:
            hooks.enter_context(owner.register_forward_pre_hook(round_owner, with_kwargs=True))
        if model.packs:
            # In this order the prompts' common starts count once.
            model(Batch.of(sorted(map(list, sequences))).to(model.device))
        else:
            # One batch, in which a sequence starts again where it would be padded.
            length = max(map(len, sequences))
            rows = np.stack([np.resize(tokens, length) for tokens in sequences])
            model.run(torch.from_numpy(rows).long().to(model.device))


def _own(weight: Tensor, ranks: RankGroup) -> Tensor:
    share = ranks.share(len(weight))
    return weight[share.start : share.stop]


def _exchange(weight: Tensor, ranks: RankGroup) -> None:
    """Gives every rank the rows that the others rounded."""
    if ranks.size > 1:
        every = weight.new_zeros(weight.shape)
        _own(every, ranks).copy_(_own(weight, ranks))
        weight.copy_(ranks.sum(every))


def check(matrices: Sequence[Matrix]) -> None:
    """Fused experts must have the library's common interface, which says what lies between them."""
    for matrix in matrices:
        if len(matrix.shape) == 3 and not hasattr(matrix.owner, "has_gate"):
            raise UserError(
                f"quantize.calibration_tokens: the experts of {matrix.name} compute in a way of "
                "their own, so their inputs are unknown; set it to 0"
            )


def _round_experts(up: Matrix, down: Matrix, x: Tensor, chosen: Tensor, ranks: RankGroup) -> None:
    """x: [tokens, hidden_size], chosen: [tokens, top_k]."""
    if up.attribute == "down_proj":
        up, down = down, up
    experts: Any = up.owner
    first, second = up.upright(up.original), down.upright(down.original)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    step = max(1, STACK_ELEMENTS // max(first.shape[1:]) ** 2)
    own = ranks.share(len(first))
    for start in range(own.start, own.stop, step):
        some = range(start, min(start + step, own.stop))
        inputs = [x[(chosen == expert).any(-1)] for expert in some]
        _round(first[start : some.stop], inputs)
        between = [rows @ first[expert].T for expert, rows in zip(some, inputs, strict=True)]
        if experts.has_bias:
            biases = getattr(experts, f"{up.attribute}_bias")[start : some.stop]
            between = [rows + bias for rows, bias in zip(between, biases, strict=True)]
        _round(second[start : some.stop], [activation(rows) for rows in between])


def _round(weights: Tensor, inputs: Sequence[Tensor]) -> None:
    weights.copy_(round_compensated(weights, torch.stack(list(map(hessian, inputs)))))


def hessian(x: Tensor) -> Tensor:
    """XᵀX of x: [tokens, in], in which no token outweighs the others."""
    if not len(x):
        return x.T @ x
    norms = x.norm(dim=1, keepdim=True).clamp(min=1e-30)
    columns = (x * (LARGEST_NORM * norms.median() / norms).clamp(max=1)).T.contiguous()
    return linear(columns, columns)


def round_compensated(weights: Tensor, hessians: Tensor) -> Tensor:
    """weights: [matrices, out, in], hessians: [matrices, in, in], each XᵀX -> as weights."""
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    # The columns with the largest inputs go first, while the most others can make up for them.
    order = diagonal.argsort(dim=1, descending=True, stable=True)
    back, stack = order.argsort(1), torch.arange(len(order), device=order.device)[:, None]
    typical = diagonal.median(1, keepdim=True).values
    # The second term outweighs the rounding of XᵀX. Without any input, rounding is to nearest.
    damping = torch.where(typical > 0, DAMPING * typical, 1) + 1e-4 * diagonal
    damped = (hessians + damping.diag_embed())[stack[..., None], order[..., None], order[:, None]]
    spread = _inverse_factor(damped)
    own = spread.diagonal(dim1=1, dim2=2)
    scales = _best_scales(weights, own[stack, back] ** -2).mT[stack, order // BLOCK]
    spread = spread / own[..., None]

    columns = weights.mT[stack, order]
    for start in range(0, columns.shape[1], LAZY_COLUMNS):
        stop = min(start + LAZY_COLUMNS, columns.shape[1])
        errors = torch.empty_like(columns[:, start:stop])
        for i in range(start, stop):
            done = errors[:, : i - start]
            exact = columns[:, i] - (spread[:, None, start:i, i] @ done)[:, 0]
            columns[:, i] = _nearest(exact, scales[:, i])
            errors[:, i - start] = exact - columns[:, i]
        columns[:, stop:].baddbmm_(spread[:, start:stop, stop:].mT, errors, alpha=-1)
    return columns[stack, back].mT


def _inverse_factor(hessians: Tensor) -> Tensor:
    """The upper triangular U with UᵀU = H⁻¹."""
    upper = torch.linalg.cholesky(hessians.double().flip(1, 2)).flip(1, 2)
    eye = torch.eye(upper.shape[1], dtype=upper.dtype, device=upper.device)
    factor: Tensor = torch.linalg.solve_triangular(upper, eye, upper=True)
    return factor.float()


def _best_scales(weights: Tensor, costs: Tensor) -> Tensor:
    """Of each block's usual scale, its half and its double, the one whose errors cost least.

    costs: [matrices, in], of a squared error in each column. -> [matrices, out, in / 32]
    """
    blocks = weights.unflatten(2, (-1, BLOCK)).contiguous()
    costs = costs.unflatten(1, (-1, BLOCK))[:, None]
    usual = scale_exponent(blocks, E2M1).clamp(min=-120).float().exp2()
    candidates = torch.stack([usual, usual / 2, usual * 2])
    errors = [((_nearest(blocks, s) - blocks).square() * costs).sum(-1, True) for s in candidates]
    return candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0, ..., 0]


def _nearest(x: Tensor, scale: Tensor) -> Tensor:
    elements = (x / scale).clamp(-E2M1.largest, E2M1.largest)
    # E2M1's values lie ½ apart up to 2, then 1 apart up to 4, and then 2.
    step = (elements.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=1) / 2
    return (elements / step).round() * step * scale
