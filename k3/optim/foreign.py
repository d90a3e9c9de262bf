"""Another optimiser in Muon's place. AdamW keeps the embedding, the head and the vectors."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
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
        """A checkpoint takes a row for each of the weight's. What has another shape goes as bytes,
        and its key says how to read them."""
        yield from self.rest.state()
        for name, weight in self.matrices.items():
            for key, value in self.own.state.get(weight, {}).items():
                is_number, rows = isinstance(value, int | float), len(weight)
                tensor = torch.from_numpy(np.array(value)) if is_number else value
                if isinstance(tensor, Tensor) and tensor.shape == weight.shape:
                    yield name, f":{key}", tensor
                    continue
                if not isinstance(tensor, Tensor) or (tensor.dim() and not self.alone):
                    raise UserError(
                        f"optimizer.plug_in: the state `{key}` of {self.path} cannot be saved; "
                        "keep numbers and tensors, and on several ranks only of the weight's shape"
                    )
                raw = tensor.flatten().view(torch.uint8)
                raw = F.pad(raw, (0, -len(raw) % rows)) if tensor.dim() else raw.repeat(rows)
                form = [str(tensor.dtype).removeprefix("torch."), tensor.shape, is_number]
                yield name, f"{json.dumps(form)}:{key}", raw.view(rows, -1)

    def load_state(self, state: Iterable[tuple[str, str, Tensor]]) -> None:
        for name, stored, value in state:
            if (weight := self.matrices.get(name)) is None:
                self.rest.load_state([(name, stored, value)])
                continue
            form, _, key = stored.partition(":")
            is_number = False
            if form:
                kind, shape, is_number = json.loads(form)
                dtype = getattr(torch, kind)
                value = value.flatten()[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            # PyTorch's own optimisers keep their scalars on the CPU.
            value = value.to(weight.device if value.dim() else "cpu", copy=True)
            self.own.state[weight][key] = value.item() if is_number else value
            self.has_moved = True
