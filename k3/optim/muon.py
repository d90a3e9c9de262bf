"""Muon for matrices, head by head where they have heads; AdamW for all the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from k3.config.optimizer import OptimizerConfig
from k3.kernels.newton_schulz import orthogonalize
from k3.model import K3
from k3.model.kda import KDA
from k3.model.mla import MLA

ADAM_BETAS = (0.9, 0.95)
STACK_ELEMENTS = 2**26
"""Blocks of one shape are orthogonalised together, up to this many elements at once."""

_NOT_MATRICES = ("embed_tokens.", "lm_head.", "conv1d.", "res_proj.", "pos_emb")

Blocks = Callable[[Tensor], tuple[Tensor, ...]]
"""Views a parameter as stacks [blocks, rows, columns] of the matrices to orthogonalise."""


def is_matrix(name: str, weight: Tensor) -> bool:
    return weight.dim() > 1 and not any(part in name for part in _NOT_MATRICES)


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

    def __init__(
        self, model: K3, config: OptimizerConfig, pieces: Mapping[str, Tensor] | None = None
    ) -> None:
        """`pieces`: the rows to update of each weight, by its name. By default, all that train."""
        self.config = config
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.parameters: Mapping[str, Tensor] = trained if pieces is None else pieces
        heads = _head_blocks(model) if config.per_head else {}
        self.blocks = {
            n: heads.get(n, _whole) for n, p in self.parameters.items() if is_matrix(n, p)
        }
        self.targets = {n: view(self.parameters[n].detach()) for n, view in self.blocks.items()}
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
            eps=config.epsilon,
            fused=True,
        )

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()

        gradients = {n: g for n in self.blocks if (g := self.parameters[n].grad) is not None}
        if not gradients:
            return
        updates, momenta = list(gradients.values()), [self.momentum[name] for name in gradients]
        torch._foreach_mul_(momenta, self.config.momentum)
        torch._foreach_add_(momenta, updates)
        torch._foreach_add_(updates, momenta, alpha=self.config.momentum)
        decay = 1 - lr * self.config.weight_decay
        torch._foreach_mul_([self.parameters[name] for name in gradients], decay)

        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, nesterov in gradients.items():
            blocks = self.blocks[name](nesterov.contiguous())
            for weights, update in zip(self.targets[name], blocks, strict=True):
                pending = by_shape[update.shape[1:]]
                pending.append((weights, update))
                if len(pending) * update.numel() >= STACK_ELEMENTS:
                    _apply(by_shape.pop(update.shape[1:]), lr)
        for pending in by_shape.values():
            _apply(pending, lr)

    @property
    def has_moved(self) -> bool:
        return any(momentum.any() for momentum in self.momentum.values())

    def state(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each weight's name, with a key and a tensor that has a row for each of the weight's."""
        for name, momentum in self.momentum.items():
            yield name, "momentum", momentum
        for name, parameter in self.others.items():
            for key, value in self.adamw.state.get(parameter, {}).items():
                yield name, key, value if value.dim() else value.expand(len(parameter))

    def load_state(self, state: Iterable[tuple[str, str, Tensor]]) -> None:
        for name, key, value in state:
            parameter = self.parameters[name]
            if key == "momentum":
                self.momentum[name].copy_(value)
            else:
                value = value[0] if key == "step" else value
                self.adamw.state[parameter][key] = value.to(parameter.device, copy=True)


def _apply(pending: list[tuple[Tensor, Tensor]], lr: float) -> None:
    weights, updates = zip(*pending, strict=True)
    orthogonal = orthogonalize(torch.cat(updates))
    # This scale gives the update AdamW's size, so that one learning rate serves both.
    scale = 0.2 * max(orthogonal.shape[1:]) ** 0.5
    parts = orthogonal.split_with_sizes([block.shape[0] for block in weights])
    torch._foreach_sub_(weights, parts, alpha=lr * scale)
