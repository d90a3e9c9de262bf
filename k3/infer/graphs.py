"""A decoding pass as one launch: CUDA graphs, one for each size of batch.

A graph repeats its kernels on the addresses that it recorded. So all that changes between two
passes is in one buffer on the device, and the graphs are dropped when the KV cache moves.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from k3.kernels.dispatch import use_triton
from k3.kernels.matmul import held_copies
from k3.model import K3, Cache, CausalLM
from k3.model.cache import Ints, Window
from k3.model.lora import AdaptedPackedStack
from k3.model.moe import StackedLinear
from k3.records.batch import Batch

STEP = 64
"""A batch is padded to a power of two, and beyond this to a multiple of it."""


def capturable(model: CausalLM) -> bool:
    """Says so where a K3 on a GPU is not, since its decoding will be several times slower."""
    if not isinstance(model, K3) or model.device.type != "cuda":
        return False
    causes = [f"{key} is set" for key in model.config.foreign_parts]
    if not use_triton(model.lm_head.weight):
        causes.append("compute.kernels is torch")
    if model.mesh.sharded:
        causes.append("its weights are spread over ranks")
    if any(isinstance(module, AdaptedPackedStack) for module in model.modules()):
        causes.append("its packed experts have adapters")
    if causes and model.mesh.world.rank == 0:
        logging.getLogger(__name__).warning("decoding without CUDA graphs: %s", ", ".join(causes))
    return not causes


@dataclass
class _Capture:
    inputs: Tensor
    """[5, size]: each sequence's token, row, past, start and slot."""
    graph: torch.cuda.CUDAGraph | None = None
    weights: tuple[Tensor, ...] = ()
    """The copies that it reads, which another engine of the same model could let go of."""


class DecodeGraphs:
    """For as long as the model's weights stand still."""

    def __init__(self, model: CausalLM, forward: Callable[[Batch, Window], None]) -> None:
        """`forward` leaves all its results in the cache."""
        self.model, self.forward = model, forward
        self._captures: dict[int, _Capture] = {}
        self._addresses: list[int] = []

    def clear(self) -> None:
        self._captures.clear()

    def decode(self, cache: Cache, rows: Ints, tokens: Ints) -> bool:
        """Reads a token for each row, unless padding needs an empty row and the cache has none."""
        count, lengths = len(rows), cache.lengths.numpy()
        size = min(1 << (count - 1).bit_length(), -(-count // STEP) * STEP, len(lengths))
        # All the padding runs in one row, whose state is set anew before a request gets it.
        spare = np.flatnonzero(lengths == 0)[: int(size > count)]
        if size > count and not len(spare):
            return False
        rows, tokens = np.append(rows, spare), np.append(tokens, np.zeros_like(spare))
        past = cache.advance(rows, np.ones_like(rows))
        lengths[spare] = 0
        starts = cache.starts[rows]
        columns = np.stack([tokens, rows, past, starts, starts + past])
        self._run(cache, np.pad(columns, [(0, 0), (0, size - len(rows))], "edge"))
        return True

    def _run(self, cache: Cache, columns: Ints) -> None:
        addresses = [x.data_ptr() for x in (*cache.states.values(), *cache.histories.values())]
        if addresses != self._addresses:
            self._addresses, self._captures = addresses, {}
        size, stream = columns.shape[1], _side_stream(cache.device)
        if first := size not in self._captures:
            inputs = torch.empty(columns.shape, dtype=torch.int64, device=cache.device)
            self._captures[size] = _Capture(inputs)
        capture = self._captures[size]
        capture.inputs.copy_(torch.from_numpy(columns).pin_memory(), non_blocking=True)
        if first:
            # This compiles kernels, casts weights and starts cuBLAS, none of which a graph may do.
            stream.wait_stream(main := torch.cuda.current_stream(cache.device))
            with torch.cuda.stream(stream):
                self._forward(cache, capture.inputs)
            main.wait_stream(stream)
            return
        if capture.graph is None:
            capture.graph, capture.weights = self._record(cache, capture.inputs), self._weights()
        capture.graph.replay()

    def _record(self, cache: Cache, inputs: Tensor) -> torch.cuda.CUDAGraph:
        """No result of a pass stays in a graph's own memory, so all the graphs share theirs."""
        pool = next((c.graph.pool() for c in self._captures.values() if c.graph), None)
        graph, stream = torch.cuda.CUDAGraph(), _side_stream(cache.device)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            self._forward(cache, inputs)
        return graph

    def _forward(self, cache: Cache, inputs: Tensor) -> None:
        tokens, rows, past, starts, slots = inputs.unbind()
        bounds = torch.arange(len(tokens) + 1)
        self.forward(Batch(tokens, bounds), Window(cache, bounds, rows, past, starts, slots, False))

    def _weights(self) -> tuple[Tensor, ...]:
        stacks = [m.held for m in self.model.modules() if isinstance(m, StackedLinear)]
        return (*held_copies(self.model.parameters()), *(x for x in stacks if x is not None))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
