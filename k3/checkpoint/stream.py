"""A model's weights as a stream of a checkpoint's tensors, from its ranks to an engine's.

Neither side holds more of the stream than a layer.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from k3.checkpoint import read, write
from k3.model import K3, CausalLM

Named = tuple[str, Tensor]


def tensors(model: CausalLM) -> Iterator[Named]:
    """What the model computes with: adapters are merged, and what QAT rounds is rounded.

    The model's ranks each get all of it, and read it to its end together. K3's experts come one at
    a time, under QAT as MXFP4. A tensor may share its memory with the model.
    """
    world = model.mesh.world
    for section in _own_sections(model):
        own = dict(section)
        offers = world.gather([(name, t.shape, t.dtype) for name, t in own.items()])
        for rank, offered in enumerate(offers):
            for name, shape, dtype in offered:
                if rank == world.rank:
                    tensor = own.pop(name).contiguous()
                else:
                    tensor = torch.empty(shape, dtype=dtype, device=model.device)
                yield name, world.broadcast(tensor, rank)


def _own_sections(model: CausalLM) -> Iterator[Iterable[Named]]:
    if isinstance(model, K3):
        for section in write.own_sections(model, packed=model.precision.weights):
            yield ((part.official(model.config), tensor) for part, tensor in section)
    else:
        from k3.checkpoint import published_shards  # Late: `transformers` takes seconds to import.

        yield from published_shards.own_sections(model, rounded=True)


def buckets(stream: Iterable[Named], nbytes: int) -> Iterator[list[Named]]:
    """Only a bucket with a single tensor can exceed `nbytes`."""
    bucket: list[Named] = []
    used = 0
    for name, tensor in stream:
        if bucket and used + tensor.nbytes > nbytes:
            yield bucket
            bucket, used = [], 0
        bucket.append((name, tensor))
        used += tensor.nbytes
    if bucket:
        yield bucket


@torch.no_grad()
def load(model: CausalLM, stream: Iterable[Named]) -> None:
    """Into a model of the same shape without adapters, which keeps its own shard of each tensor."""
    if isinstance(model, K3):
        return read.receive(model, stream)
    from k3.checkpoint import published_shards

    published_shards.receive(model, stream)
