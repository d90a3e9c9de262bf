"""Sampling and scoring on a model that is spread over ranks, each with requests of its own.

A pass needs every rank's weights, and the ranks want different numbers of passes, of different
models. So they vote before each one (`RankGroup.vote`). A rank that wanted another pass, or that
only waits for the others, runs the winner on a token that means nothing.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from k3.model.parallel.mesh import RankGroup


class Lockstep:
    """Votes before each call of a module. Passes with a gradient are in step already."""

    def __init__(
        self, module: nn.Module, world: RankGroup, device: torch.device, idle: Callable[[], Any]
    ) -> None:
        """All ranks make theirs in the same order. `idle` is the least call of the module."""
        self.world, self.device, self.idle, self._idling = world, device, idle, False
        # The ranks must agree on autocast too, which decides the type of what they exchange.
        self._numbers = [world.nominate(weakref.WeakMethod(m)) for m in (self._fp32, self._bf16)]
        module.register_forward_pre_hook(self._vote, prepend=True)

    def _vote(self, *_: object) -> None:
        if not (self._idling or torch.is_grad_enabled()):
            self.world.vote(self._numbers[torch.is_autocast_enabled(self.device.type)])

    def _fp32(self) -> None:
        self._join(torch.autocast(self.device.type, enabled=False))

    def _bf16(self) -> None:
        self._join(torch.autocast(self.device.type, torch.bfloat16))

    def _join(self, precision: AbstractContextManager[object]) -> None:
        self._idling = True
        try:
            with torch.no_grad(), precision:
                self.idle()
        finally:
            self._idling = False
