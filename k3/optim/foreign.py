"""Another optimiser in Muon's place. AdamW keeps the embedding, the head and the vectors."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from k3.config.optimizer import OptimizerConfig
from k3.config.plug_ins import resolve
from k3.errors import UserError
from k3.model import K3
from k3.optim.muon import Muon, is_matrix
from k3.parallel.share import mesh_of


class Foreign:
    """Has `Muon`'s interface."""

    def __init__(self, model: K3, config: OptimizerConfig, pieces: Mapping[str, Tensor]) -> None:
        assert config.plug_in
        self.path, self.parameters, self.has_moved = config.plug_in, pieces, False
        self.alone = mesh_of(model).world.size == 1
        self.matrices = {n: p for n, p in pieces.items() if is_matrix(n, p)}
        self.rest = Muon(model, config, {n: p for n, p in pieces.items() if n not in self.matrices})
        kind = resolve(self.path, "optimizer.plug_in", torch.optim.Optimizer)
        # A rank may own no matrix, and PyTorch refuses an empty list but not an empty group.
        groups = [{"params": list(self.matrices.values())}]
        self.own: torch.optim.Optimizer = kind(
            groups, lr=config.lr, weight_decay=config.weight_decay
        )

    def step(self, lr: float) -> None:
        for group in self.own.param_groups:
            group["lr"] = lr
        self.own.step()
        self.rest.step(lr)
        self.has_moved = True

    def state(self) -> Iterator[tuple[str, str, Tensor]]:
        """A checkpoint wants a row for each of the weight's, so the key carries the true shape."""
        yield from self.rest.state()
        for name, weight in self.matrices.items():
            for key, value in self.own.state.get(weight, {}).items():
                rows = len(weight)
                if isinstance(value, int | float):
                    kind = torch.float64 if isinstance(value, float) else None
                    form, kept = "number", torch.tensor(value, dtype=kind).expand(rows)
                elif isinstance(value, Tensor) and value.shape == weight.shape:
                    form, kept = "rows", value
                elif isinstance(value, Tensor) and not value.dim():
                    form, kept = "scalar", value.expand(rows)
                elif isinstance(value, Tensor) and self.alone:
                    form = json.dumps(value.shape)
                    kept = F.pad(value.flatten(), (0, -value.numel() % rows)).view(rows, -1)
                else:
                    raise UserError(
                        f"optimizer.plug_in: the state `{key}` of {self.path} cannot be saved; "
                        "keep numbers and tensors, and on several ranks only of the weight's shape"
                    )
                yield name, f"{form}:{key}", kept

    def load_state(self, state: Iterable[tuple[str, str, Tensor]]) -> None:
        for name, stored, kept in state:
            if (weight := self.matrices.get(name)) is None:
                self.rest.load_state([(name, stored, kept)])
                continue
            form, _, key = stored.partition(":")
            value: Tensor | float
            if form == "number":
                value = kept[0].item()
            elif form == "scalar":
                value = kept[0].clone()
            else:
                shape = weight.shape if form == "rows" else json.loads(form)
                value = kept.flatten()[: math.prod(shape)].view(shape).to(weight.device, copy=True)
            self.own.state[weight][key] = value
            self.has_moved = True
