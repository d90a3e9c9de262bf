"""Muon for matrices and AdamW for the rest, on any number of ranks."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from k3.config.inputs import resolve
from k3.config.optimizer import OptimizerConfig
from k3.config.section import needs_extra
from k3.errors import UserError
from k3.kernels.newton_schulz import orthogonalize
from k3.model import CausalLM
from k3.model.causal import Blocks
from k3.model.k3 import is_routed
from k3.model.layer import Depth, Layer, Signals
from k3.model.parallel.fsdp import is_sharded, local, own_rows, rows_by_rank
from k3.model.parallel.mesh import RankGroup, RowCounts, all_to_all
from k3.model.parallel.shard import Shard, holders

if TYPE_CHECKING:
    from k3.model.parallel.zero import Zero

ADAM_BETAS = (0.9, 0.95)
STACK_ELEMENTS = 2**26
"""Blocks of one shape are orthogonalised together, up to this many elements at once."""


class SpreadMatrix(NamedTuple):
    blocks: Blocks
    rows: list[range]
    """By rank."""
    columns: int

    @property
    def elements(self) -> int:
        return self.rows[-1].stop * self.columns


class Muon:
    """A parameter without a gradient is left alone: it neither moves nor decays."""

    def __init__(
        self, model: CausalLM, config: OptimizerConfig, pieces: Mapping[str, Tensor] | None = None
    ) -> None:
        """`pieces`: the rows to update of each weight, by its name. By default, all that train."""
        self.config = config
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self.parameters: Mapping[str, Tensor] = trained if pieces is None else pieces
        blocks = model.muon_blocks(config.per_head) if config.name == "muon" else {}
        self.blocks = {name: blocks[name] for name in self.parameters if name in blocks}
        self.ranks = model.mesh.replicas
        # What is stacked is copied several times, and a rank's memory is to shrink with its share.
        self.stack_elements = STACK_ELEMENTS // (self.ranks.size if model.mesh.config.fsdp else 1)
        self.spread = {
            name: SpreadMatrix(blocks[name], rows_by_rank(weight), weight.shape[1])
            for name, weight in trained.items()
            if name in blocks and is_sharded(weight) and weight.dim() == 2
        }
        """Matrices of which this rank has some rows, or none. A stack is cut between experts."""
        self.targets = {
            name: view(self.parameters[name].detach())
            for name, view in self.blocks.items()
            if name not in self.spread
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
            eps=config.epsilon,
            fused=True,
        )

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group in self.adamw.param_groups:
            group["lr"] = lr
        self.adamw.step()

        gradients = {n: g for n in self.blocks if (g := self.parameters[n].grad) is not None}
        if gradients:
            updates, momenta = list(gradients.values()), [self.momentum[n] for n in gradients]
            torch._foreach_mul_(momenta, self.config.momentum)
            torch._foreach_add_(momenta, updates)
            torch._foreach_add_(updates, momenta, alpha=self.config.momentum)
            decay = 1 - lr * self.config.weight_decay
            torch._foreach_mul_([self.parameters[name] for name in gradients], decay)

        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name in filter(self.targets.__contains__, gradients):
            blocks = self.blocks[name](gradients[name].contiguous())
            for weights, update in zip(self.targets[name], blocks, strict=True):
                pending = by_shape[update.shape[1:]]
                pending.append((weights, update))
                if len(pending) * update.numel() >= self.stack_elements:
                    _apply(by_shape.pop(update.shape[1:]), lr)
        for pending in by_shape.values():
            _apply(pending, lr)
        # Matrices of one size share a round, so that no rank waits long for another.
        names = sorted(self.spread, key=lambda name: -self.spread[name].elements)
        for first in range(0, len(names), self.ranks.size):
            self._step_spread(names[first : first + self.ranks.size], gradients, lr)

    def _step_spread(self, names: list[str], nesterov: Mapping[str, Tensor], lr: float) -> None:
        """Rank r fetches all rows of the r-th matrix, orthogonalises it, and deals them back."""
        ranks, matrices = self.ranks, [self.spread[name] for name in names]
        sent = [len(m.rows[ranks.rank]) * m.columns for m in matrices]
        own = matrices[ranks.rank] if ranks.rank < len(matrices) else None
        received = [len(rows) * own.columns for rows in own.rows] if own else [0] * ranks.size
        split = RowCounts(sent + [0] * (ranks.size - len(sent)), received)
        pieces = [nesterov[name].flatten() for name in names if name in self.parameters]
        nothing = next(iter(self.parameters.values())).new_empty(0)
        update = all_to_all(ranks, torch.cat([nothing, *pieces]), split)
        change = torch.zeros_like(update)
        if own:
            views = (own.blocks(x.view(-1, own.columns)) for x in (change, update))
            for pair in zip(*views, strict=True):
                _apply([pair], lr)
        for name, rows in zip(
            names, all_to_all(ranks, change, split.back).split(sent), strict=True
        ):
            if (piece := self.parameters.get(name)) is not None:
                piece.add_(rows.view_as(piece))

    @property
    def has_moved(self) -> bool:
        if self.config.name == "adamw":
            return bool(self.adamw.state)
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


class Foreign:
    """A user's optimiser in Muon's place. AdamW keeps the embedding, the head and the vectors."""

    def __init__(
        self, model: CausalLM, config: OptimizerConfig, pieces: Mapping[str, Tensor]
    ) -> None:
        assert config.plug_in
        if any(p.requires_grad and is_sharded(p) for p in model.parameters()):
            raise UserError(
                "optimizer.plug_in is given whole matrices, and compute.parallel.zero: 3 leaves a "
                "rank only some rows of each; use zero: 2"
            )
        self.path, self.parameters, self.has_moved = config.plug_in, pieces, False
        self.alone = model.mesh.world.size == 1
        matrices = model.muon_blocks(per_head=False)
        self.matrices = {n: p for n, p in pieces.items() if n in matrices}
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


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """A linear warm-up, then a cosine. `step` counts from 0."""
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.lr * (config.final_lr + (1 - config.final_lr) * cosine)


class ShardedMuon:
    """Weights that several ranks hold go through ZeRO; the others are this rank's alone."""

    def __init__(self, model: CausalLM, config: OptimizerConfig) -> None:
        self.model, self.config, self.mesh = model, config, model.mesh
        held: dict[RankGroup, dict[str, nn.Parameter]] = defaultdict(dict)
        self.sharded: dict[str, nn.Parameter] = {}
        """FSDP2 leaves each rank the summed gradient of its own rows."""
        for name, weight in model.named_parameters():
            if weight.requires_grad and is_sharded(weight):
                self.sharded[name] = weight
            elif weight.requires_grad:
                held[holders(model, name)][name] = weight
        self.alone = {n: w for g, ws in held.items() if g.size == 1 for n, w in ws.items()}
        # In one order on all ranks, since a rank waits for the others of each group in turn.
        groups = sorted((group for group in held if group.size > 1), key=lambda g: -g.size)
        # A matrix is updated as a whole, but a stack of experts may be cut between two of them.
        uncut = {
            name
            for name in model.muon_blocks(per_head=False)
            if not (is_routed(name) and model.get_parameter(name).dim() == 3)
        }
        eager = self.mesh.config.zero == 2
        self.zeros = [_zero(held[group], group, 2 if eager else 1, uncut) for group in groups]

        pieces: dict[str, Tensor] = dict(self.alone)
        self.rows = {name: range(len(weight)) for name, weight in self.alone.items()}
        """Of each weight that this rank updates."""
        for zero in self.zeros:
            pieces |= zero.pieces
            self.rows |= zero.rows
        for name, weight in self.sharded.items():
            if rows := own_rows(weight):
                pieces[name], self.rows[name] = local(weight), rows
        self.muon = (Foreign if config.plug_in else Muon)(model, config, pieces)
        # The pipeline's two ends meet only once a step, so they cannot reduce as they go.
        self._eager = [z for z in self.zeros if eager and not self._spans_stages(z.group)]
        self._reduced: set[str] = set()
        if self._eager:
            for index, layer in enumerate(model.layers):
                if isinstance(layer, Layer):
                    layer.register_forward_hook(partial(self._watch, index))

    def _spans_stages(self, group: RankGroup) -> bool:
        return group.size > self.mesh.replicas.size

    def _watch(self, index: int, _: Layer, __: object, output: tuple[Depth, Signals]) -> None:
        """Once the backward pass reaches a layer's output, the next layer's gradients are whole."""
        model = self.model
        assert isinstance(model, Shard)
        following = f"layers.{index + 1}."
        if index + 1 == model.config.layers or not output[0].running.requires_grad:
            return
        if model.stage_of(following) == model.stage_of(f"layers.{index}"):
            output[0].running.register_hook(lambda _: self._reduce(following))

    def _reduce(self, prefix: str, stage: int | None = None) -> None:
        model = self.model
        for zero in self._eager:
            names = [n for n in zero.weights if n.startswith(prefix) and n not in self._reduced]
            if isinstance(model, Shard):
                names = [name for name in names if stage in (None, model.stage_of(name))]
            self._reduced.update(names)
            zero.reduce(names)

    def after_backward(self, stage: int) -> None:
        """Under ZeRO-2, leaves each rank only its shard of a pipeline stage's gradients."""
        if self._eager:
            self._reduce("", stage)
            self._reduced.clear()
            for zero in self._eager:
                zero.accumulate()

    def gather_gradients(self, count: float) -> float:
        """Sums them over the ranks, divides them by `count` and clips them. Returns their norm."""
        counted = [weight.grad for weight in self.alone.values() if weight.grad is not None]
        for name, weight in self.sharded.items():
            if name in self.rows and weight.grad is not None:
                counted.append(gradient := local(weight.grad))
                self.muon.parameters[name].grad = gradient
        for zero in self.zeros:
            if zero not in self._eager:
                zero.reduce(zero.weights)
                zero.accumulate()
            counted.append(zero.collect())
        pieces = [piece for piece in self.muon.parameters.values() if piece.grad is not None]
        for piece in pieces:
            assert piece.grad is not None
            piece.grad.div_(count)
        norm = nn.utils.get_total_norm(counted, foreach=True)
        if self.mesh.world.size > 1:
            norm = self.mesh.world.sum(norm.to(self.model.device).square()).sqrt()
        nn.utils.clip_grads_with_norm_(pieces, self.config.clip, norm, foreach=True)
        return float(norm)

    def step(self, lr: float) -> None:
        self.muon.step(lr)
        for zero in self.zeros:
            zero.publish()

    def zero_grad(self) -> None:
        self.model.zero_grad()
        for zero in self.zeros:
            zero.discard()
        for piece in self.muon.parameters.values():
            piece.grad = None

    @property
    def has_moved(self) -> bool:
        """All ranks ask together."""
        return any(self.mesh.world.gather(self.muon.has_moved))


def _zero(
    weights: dict[str, nn.Parameter], group: RankGroup, stage: int, uncut: set[str]
) -> "Zero":
    with needs_extra("cluster", "training on several ranks"):
        from k3.model.parallel.zero import Zero
    return Zero(weights, group, stage, uncut)
