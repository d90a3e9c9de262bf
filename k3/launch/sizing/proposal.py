"""The fastest mesh that fits: on the site's devices if one does, and else on the fewest more."""

import json
from collections.abc import Collection, Iterator
from itertools import product

from k3.config.compute import Compute
from k3.config.parallel import ParallelConfig
from k3.config.site import Site
from k3.launch.sizing.cost import seconds
from k3.launch.sizing.memory import moments
from k3.launch.sizing.shape import Shape
from k3.launch.sizing.workload import Workload

NODE_GPUS = 8
MOST_RANKS = 2**16
MICRO_BATCHES = (1, 4, 16)
"""A rank's part of a micro-batch is tried at the site's size, divided by each of these."""
MESH_KEYS = {
    "data",
    "expert",
    "context",
    "pipeline",
    "virtual_stages",
    "zero",
    "recompute",
    "nodes",
}


def propose(
    shape: Shape, loads: Collection[Workload], site: Site, capacity: int, peak: float
) -> Compute | None:
    """A CPU's ranks share one memory, so more of them are never proposed."""

    def fits(compute: Compute) -> bool:
        return all(
            moment.total <= capacity
            for load in hardest_first
            for moment in moments(shape, load, compute, capacity)
        )

    def time(compute: Compute) -> float:
        return sum(seconds(shape, load, compute, site.hardware, peak) for load in loads)

    hardest_first = sorted(set(loads), key=lambda load: (-load.copies, -load.longest))
    for ranks, nodes in _sizes(site.compute):
        fitting = filter(fits, _layouts(shape, site.compute, ranks, nodes))
        if best := min(fitting, key=time, default=None):
            return best
    return None


def as_yaml(compute: Compute) -> str:
    """The proposal as a line for the site's file."""
    mesh = compute.parallel.model_dump(include=MESH_KEYS)
    settings = {"micro_batch_tokens": compute.micro_batch_tokens, "parallel": mesh}
    return "compute: " + json.dumps(settings).replace('"', "")


def _sizes(compute: Compute) -> Iterator[tuple[int, int]]:
    ranks, nodes = compute.parallel.ranks, compute.parallel.nodes
    yield ranks, nodes
    while compute.device != "cpu" and 2 * ranks <= MOST_RANKS:
        ranks *= 2
        nodes *= 2 if nodes > 1 or ranks > NODE_GPUS else 1
        yield ranks, nodes


def _layouts(shape: Shape, compute: Compute, ranks: int, nodes: int) -> Iterator[Compute]:
    """The simpler of two equally fast ones comes first."""
    config, kept = shape.config, compute.parallel.model_dump(exclude=MESH_KEYS)
    per_rank = compute.micro_batch_tokens // compute.parallel.context
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for pipeline, context, expert in product(divisors, repeat=3):
        data, left = divmod(ranks, pipeline * context * expert)
        if left or pipeline > config.layers or config.moe.experts % expert:
            continue
        virtual = (1, 2) if 1 < pipeline <= config.layers // 2 else (1,)
        zeros = (1, 2) if ranks > pipeline else (1,)
        for stages, zero, recompute in product(virtual, zeros, (False, True)):
            parallel = ParallelConfig(
                **kept,
                data=data,
                expert=expert,
                context=context,
                pipeline=pipeline,
                virtual_stages=stages,
                zero=zero,
                recompute=recompute,
                nodes=nodes,
            )
            for divisor in MICRO_BATCHES:
                tokens = max(1, per_rank * context // divisor)
                yield compute.model_copy(
                    update={"parallel": parallel, "micro_batch_tokens": tokens}
                )
