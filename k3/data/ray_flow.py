"""Where k3 meets Ray Data.

Only sources must be within the workers' reach. Results come back through the object store, so a
cluster needs no shared disk.
"""

import logging
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import k3.local  # noqa: F401

# isort: split
import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from k3.errors import InfrastructureError, UserError

A = TypeVar("A")
B = TypeVar("B")

BUFFER_BYTES = 2**24
"""For each worker. Ray's default, half the object store, would let memory grow with the corpus."""


@dataclass(frozen=True)
class RayFlow:
    """A `Flow`. It needs an open `ray_session`."""

    workers: int

    @classmethod
    def of(cls, workers: int | None) -> Self:
        """None takes one for each of the cluster's cores."""
        return cls(workers or max(1, int(ray.cluster_resources().get("CPU", 0))))

    def map(
        self,
        readers: Sequence[Callable[[], Iterable[A]]],
        work: Callable[[A], B],
        *,
        share: bool = False,
        ordered: bool = False,
        here: bool = False,
    ) -> Iterator[B]:
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        # It counts one reader as one input, however many batches that yields.
        warnings.filterwarnings("ignore", "The maximum number of concurrent tasks")
        pool = TaskPoolStrategy(size=self.workers)
        # Ray Data fuses two steps into one task only if they ask for the same resources.
        apart: dict[str, Any] = {"num_cpus": 0} if share else {}
        with DataContext.current(self._context(ordered)):
            batches = ray.data.read_datasource(
                _Readers(readers, here), override_num_blocks=len(readers), compute=pool, **apart
            )
            results = batches.map_batches(
                partial(_work, work), batch_size=None, batch_format="pyarrow", compute=pool
            )
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for result in _unpacked(block):
                if isinstance(result, Exception):
                    raise result
                yield result

    def _context(self, ordered: bool) -> DataContext:
        context = DataContext.get_current().copy()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.target_max_block_size = 2**10 if ordered else 2**19
        context.execution_no_progress_timeout_s = -1  # A language model may take any time.
        options = context.execution_options
        options.preserve_order = ordered
        options.resource_limits = options.resource_limits.copy(
            object_store_memory=BUFFER_BYTES * self.workers
        )
        return context


class _Readers(Datasource):
    def __init__(self, readers: Sequence[Callable[[], Iterable[object]]], here: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._readers, self._here = readers, here

    @property
    def supports_distributed_reads(self) -> bool:
        return not self._here

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_read, reader), unknown) for reader in self._readers]


def _read(reader: Callable[[], Iterable[object]]) -> Iterator[pa.Table]:
    """A failure with a message of its own travels as a value, which spares it Ray's traceback."""
    try:
        yield from map(_packed, reader())
    except (UserError, InfrastructureError) as error:
        yield _packed(error)


def _work(work: Callable[[Any], object], block: pa.Table) -> Iterator[pa.Table]:
    try:
        for batch in _unpacked(block):
            yield _packed(batch if isinstance(batch, Exception) else work(batch))
    except (UserError, InfrastructureError) as error:
        yield _packed(error)


def _packed(batch: object) -> pa.Table:
    """A row is a whole batch: users' records have no common schema for Arrow to hold them in."""
    return pa.table({"batch": pa.array([pickle.dumps(batch)], pa.large_binary())})


def _unpacked(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(row.as_buffer()) for row in block["batch"])
