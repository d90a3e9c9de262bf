"""Muon for matrices, head by head where they have heads; AdamW for all the rest."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from k3.config.optimizer import OptimizerConfig
from k3.kernels.matmul import batched
from k3.model import K3
from k3.model.kda import KDA
from k3.model.mla import MLA

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ADAM_BETAS = (0.9, 0.95)
STACK_ELEMENTS = 2**26
"""Blocks of one shape are orthogonalised together, up to this many elements at once."""

_NOT_MATRICES = ("embed_tokens.", "lm_head.", "conv1d.", "res_proj.", "pos_emb")

Blocks = Callable[[Tensor], tuple[Tensor, ...]]
"""Views a parameter as stacks [blocks, rows, columns] of the matrices to orthogonalise."""


def orthogonalize(x: Tensor) -> Tensor:
    """x: [blocks, rows, columns] -> the same singular vectors, with singular values near 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).contiguous()
    for _ in range(5):
        gram = batched(x, x.mT)
        polynomial = batched(gram, gram).mul_(c).add_(gram, alpha=b)
        x = batched(polynomial, x).add_(x, alpha=a)
    return x


def _whole(x: Tensor) -> tuple[Tensor, ...]:
    return (x if x.dim() == 3 else x.flatten(1)[None],)


def _by_head(heads: int, *rows: int) -> Blocks:
    return lambda x: x.view(heads, -1, x.shape[1]).split(list(rows) or len(x), 1)


def _head_blocks(model: K3) -> dict[str, Blocks]:
    blocks = {}
    for name, module in model.named_modules():
        if isinstance(module, KDA):
            for part in "qkv":
                blocks[f"{name}.{part}_proj.weight"] = _by_head(module.config.heads)
        elif isinstance(module, MLA):
            c = module.config
            blocks[f"{name}.{'q_b' if c.q_rank else 'q'}_proj.weight"] = _by_head(c.heads)
            blocks[f"{name}.kv_b_proj.weight"] = _by_head(c.heads, c.key_dim, c.value_dim)
        elif name.endswith("wqkv") and model.config.vision:
            blocks[f"{name}.weight"] = _by_head(3 * model.config.vision.heads)
    return blocks


class Muon:
    """A parameter without a gradient is left alone: it neither moves nor decays."""

    def __init__(self, model: K3, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        heads = _head_blocks(model)
        self.blocks = {
            name: heads.get(name, _whole)
            for name, parameter in self.parameters.items()
            if parameter.dim() > 1 and not any(part in name for part in _NOT_MATRICES)
        }
        self.momentum = {name: torch.zeros_like(self.parameters[name]) for name in self.blocks}
        self.others = {n: p for n, p in self.parameters.items() if n not in self.blocks}
        tables = [p for p in self.others.values() if p.dim() > 1]
        vectors = [p for p in self.others.values() if p.dim() == 1]
        self.adamw = torch.optim.AdamW(
            [
                {"params": tables, "weight_decay": config.weight_decay},
                {"params": vectors, "weight_decay": 0.0},
            ],
            betas=ADAM_BETAS,
            fused=True,
        )

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()

        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, blocks in self.blocks.items():
            parameter = self.parameters[name]
            if parameter.grad is None:
                continue
            momentum = self.momentum[name].mul_(self.config.momentum).add_(parameter.grad)
            nesterov = parameter.grad.add_(momentum, alpha=self.config.momentum).contiguous()
            parameter.mul_(1 - lr * self.config.weight_decay)
            for weights, update in zip(blocks(parameter), blocks(nesterov), strict=True):
                pending = by_shape[update.shape[1:]]
                pending.append((weights, update))
                if len(pending) * update.numel() >= STACK_ELEMENTS:
                    _apply(by_shape.pop(update.shape[1:]), lr)
        for pending in by_shape.values():
            _apply(pending, lr)

    @property
    def has_moved(self) -> bool:
        return any(momentum.any() for momentum in self.momentum.values())

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"momentum/{name}": value for name, value in self.momentum.items()}
        for name, parameter in self.others.items():
            for key, value in self.adamw.state.get(parameter, {}).items():
                state[f"{key}/{name}"] = value
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for entry, value in state.items():
            key, name = entry.split("/")
            parameter: nn.Parameter = self.parameters[name]
            if key == "momentum":
                self.momentum[name].copy_(value)
            else:
                self.adamw.state[parameter][key] = value.to(parameter.device, copy=True)


def _apply(pending: list[tuple[Tensor, Tensor]], lr: float) -> None:
    weights, updates = zip(*pending, strict=True)
    orthogonal = orthogonalize(torch.cat(updates))
    # This scale gives the update AdamW's size, so that one learning rate serves both.
    scale = 0.2 * max(orthogonal.shape[1:]) ** 0.5
    for target, update in zip(weights, orthogonal.split([len(w) for w in weights]), strict=True):
        target.sub_(update, alpha=lr * scale)
