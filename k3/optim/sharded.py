"""Muon for a model on any number of ranks, each of which updates its own rows of the weights."""

from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn

from k3.config.extras import needs_extra
from k3.config.optimizer import OptimizerConfig
from k3.model import K3
from k3.model.layer import Depth, Layer, Signals
from k3.optim.foreign import Foreign
from k3.optim.muon import Muon, is_matrix
from k3.parallel.mesh import Group
from k3.parallel.share import Share, holders, is_routed, mesh_of

if TYPE_CHECKING:
    from k3.parallel.zero import Zero


class ShardedMuon:
    """Weights that several ranks hold go through ZeRO; the others are this rank's alone."""

    def __init__(self, model: K3, config: OptimizerConfig) -> None:
        self.model, self.config, self.mesh = model, config, mesh_of(model)
        held: dict[Group, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                held[holders(model, name)][name] = weight
        self.alone = {n: w for g, ws in held.items() if g.size == 1 for n, w in ws.items()}
        # In one order on all ranks, since a rank waits for the others of each group in turn.
        groups = sorted((group for group in held if group.size > 1), key=lambda g: -g.size)
        self.zeros = [_zero(held[group], group, self.mesh.config.zero) for group in groups]

        pieces: dict[str, Tensor] = dict(self.alone)
        self.rows = {name: range(len(weight)) for name, weight in self.alone.items()}
        """Of each weight that this rank updates."""
        for zero in self.zeros:
            pieces |= zero.pieces
            self.rows |= zero.rows
        self.muon = (Foreign if config.plug_in else Muon)(model, config, pieces)
        # The pipeline's two ends meet only once a step, so they cannot reduce as they go.
        eager = self.mesh.config.zero == 2
        self._eager = [z for z in self.zeros if eager and not self._spans_stages(z.group)]
        self._reduced: set[str] = set()
        if self._eager:
            for index, layer in enumerate(model.layers):
                if isinstance(layer, Layer):
                    layer.register_forward_hook(partial(self._watch, index))

    def _spans_stages(self, group: Group) -> bool:
        return group.size > self.mesh.replicas.size

    def _watch(self, index: int, _: Layer, __: object, output: tuple[Depth, Signals]) -> None:
        """Once the backward pass reaches a layer's output, the next layer's gradients are whole."""
        model = self.model
        assert isinstance(model, Share)
        following = f"layers.{index + 1}."
        if index + 1 == model.config.layers or not output[0].running.requires_grad:
            return
        if model.stage_of(following) == model.stage_of(f"layers.{index}"):
            output[0].running.register_hook(lambda _: self._reduce(following))

    def _reduce(self, prefix: str, stage: int | None = None) -> None:
        model = self.model
        assert isinstance(model, Share)
        for zero in self._eager:
            names = [n for n in zero.weights if n.startswith(prefix) and n not in self._reduced]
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
            for piece in zero.pieces.values():
                piece.grad = None

    @property
    def has_moved(self) -> bool:
        """All ranks ask together."""
        return any(self.mesh.world.gather(self.muon.has_moved))


def _zero(weights: dict[str, nn.Parameter], group: Group, stage: int) -> "Zero":
    with needs_extra("cluster", "training on several ranks"):
        from k3.parallel.zero import Zero
    uncut = [n for n, weight in weights.items() if is_matrix(n, weight) and not is_routed(n)]
    return Zero(weights, group, stage, uncut)
