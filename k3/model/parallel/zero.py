"""ZeRO-1 and ZeRO-2, by DeepSpeed. No other module imports it.

DeepSpeed lays the weights end to end, cuts them into equal shards, reduces each shard's gradient
on its rank and gathers the new weights. Muon needs whole matrices, so a rank also fetches the rest
of the two, at most, that lie across its shard's ends, and updates them as its neighbour does.
"""

import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import cast

import deepspeed
import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils.timer import NoopTimer
from torch import Tensor, nn

from k3.model.parallel.mesh import RankGroup, RowCounts, all_to_all

BUCKET = 2**25
"""The most elements of gradient that are reduced at once."""

# Or DeepSpeed tries the compiler on all its operations, and builds one that only inference uses.
vars(deepspeed.ops).setdefault("__compatible_ops__", {})
# DeepSpeed's own call, which every rank would report.
warnings.filterwarnings("ignore", r".*all_gather_into_tensor` is deprecated", FutureWarning)


class _Engine(DeepSpeedZeroOptimizer):  # type: ignore[misc]
    def create_gradient_handling_hooks(self) -> None:
        """Its hooks fill buckets as gradients come, and a rank with no image has fewer."""


class Zero:
    """Weights that all ranks of a group hold, and of which each updates a shard."""

    def __init__(
        self,
        weights: Mapping[str, nn.Parameter],
        group: RankGroup,
        stage: int,
        uncut: Collection[str],
    ) -> None:
        """`uncut`: the weights that are updated as a whole. The others may be cut between rows."""
        self.weights, self.group = weights, group
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        self.engine = engine = _Engine(
            torch.optim.SGD(weights.values()),
            {weight: name for name, weight in weights.items()},
            NoopTimer(),
            {},
            dp_process_group=group.handle,
            partition_grads=stage == 2,
            reduce_bucket_size=min(BUCKET, sum(weight.numel() for weight in weights.values())),
            use_multi_rank_bucket_allreduce=False,
            communication_data_type=torch.float32,
            gradient_average=False,
            parameter_alignment=True,
        )
        engine.set_gradient_accumulation_boundary(True)
        # The weights are fp32 already. With no second copy, QK-clip cannot miss the master.
        shard = engine.parallel_partitioned_bit16_groups[0][group.rank]
        engine.single_partition_of_fp32_groups[0].data = shard

        self.starts = dict(zip(weights, engine.round_robin_bit16_offsets[0], strict=True))
        self.shards = [range(r * len(shard), (r + 1) * len(shard)) for r in range(group.size)]
        rows = [self._rows(shard, uncut) for shard in self.shards]
        self.rows = rows[group.rank]
        """Of each weight that this rank updates."""
        self.spans = [self._span(*each) for each in zip(self.shards, rows, strict=True)]
        self.pieces = {n: weights[n].detach()[r.start : r.stop] for n, r in self.rows.items()}
        self.used: set[str] = set()

    def _rows(self, shard: range, uncut: Collection[str]) -> dict[str, range]:
        rows = {}
        for name, weight in self.weights.items():
            start, width = self.starts[name], weight.numel() // len(weight)
            if part := _overlap(shard, range(start, start + weight.numel())):
                touched = range((part.start - start) // width, -((start - part.stop) // width))
                rows[name] = range(len(weight)) if name in uncut else touched
        return rows

    def _span(self, shard: range, rows: Mapping[str, range]) -> range:
        """The shard, widened to whole rows."""
        ends = [self._place(name, end) for name, r in rows.items() for end in (r.start, r.stop)]
        return range(min([shard.start, *ends]), max([shard.stop, *ends]))

    def _place(self, name: str, row: int) -> int:
        weight = self.weights[name]
        return int(self.starts[name] + row * (weight.numel() // len(weight)))

    def reduce(self, names: Iterable[str]) -> None:
        """Hands these weights' gradients over. All ranks name the same ones, in the same order."""
        self.engine.setup_buckets()
        for name in names:
            weight = self.weights[name]
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            else:
                self.used.add(name)
            self.engine.reduce_ready_partitions_and_remove_grads(weight, 0)

    def accumulate(self) -> None:
        """Adds all that was handed over to the shards' gradients."""
        self.engine.setup_buckets()
        self.engine.overlapping_partition_gradients_reduce_epilogue()

    def collect(self) -> Tensor:
        """Gives a gradient to each piece that had one on any rank. Returns the shard's, a view."""
        rank, parts = self.group.rank, self.engine.averaged_gradients[0]
        shard, span = self.shards[rank], self.spans[rank]
        gradient = parts[0].new_empty(len(span))
        before, own, after = gradient.tensor_split(
            [shard.start - span.start, shard.stop - span.start]
        )
        torch.cat([part.flatten() for part in parts], out=own)

        others = [r != rank for r in range(self.group.size)]
        sent = [
            _overlap(shard, s) if o else range(0) for s, o in zip(self.spans, others, strict=True)
        ]
        received = [len(_overlap(s, span)) * o for s, o in zip(self.shards, others, strict=True)]
        wanted = torch.cat([own[r.start - shard.start :][: len(r)] for r in sent])
        fetched = all_to_all(self.group, wanted, RowCounts([len(r) for r in sent], received))
        before.copy_(fetched[: len(before)])
        after.copy_(fetched[len(before) :])

        flags = self.group.max(own.new_tensor([name in self.used for name in self.weights]))
        for name, used in zip(self.weights, flags.tolist(), strict=True):
            if used and (piece := self.pieces.get(name)) is not None:
                first = self._place(name, self.rows[name].start) - span.start
                piece.grad = gradient[first : first + piece.numel()].view_as(piece)
        self.discard()
        return cast(Tensor, own)

    def discard(self) -> None:
        self.engine.averaged_gradients[0] = self.engine.all_grad_tensors[0] = None
        self.used.clear()

    def publish(self) -> None:
        """Gives every rank the shards that the others have updated."""
        self.engine.update_lp_params()


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
