"""How a step runs: readers yield batches, workers map them, and the caller takes the results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

from k3.config.compute import RayConfig
from k3.data.read.files import File
from k3.workers import ray_session

A = TypeVar("A")
B = TypeVar("B")

SMALL = 2**25
"""One core cleans this many bytes in less time than Ray Data takes to start."""
PACKED = 4
"""What a compressed file is taken to hold, for each of its bytes."""


class Flow(Protocol):
    @property
    def workers(self) -> int: ...

    def map(
        self,
        readers: Sequence[Callable[[], Iterable[A]]],
        work: Callable[[A], B],
        *,
        share: bool = False,
        ordered: bool = False,
        here: bool = False,
    ) -> Iterator[B]:
        """`work` of every batch; in no fixed order, unless `ordered`.

        A batch is worked on where it was read, unless it is to be `share`d among all workers,
        which a few large files need. With `here`, the readers run on this machine.
        """


class OneProcess:
    workers = 1

    def map(
        self,
        readers: Sequence[Callable[[], Iterable[A]]],
        work: Callable[[A], B],
        **placement: bool,
    ) -> Iterator[B]:
        return (work(batch) for reader in readers for batch in reader())


@contextmanager
def open_flow(ray: RayConfig, *, small: bool) -> Iterator[Flow]:
    """Ray Data, unless the work is `small` and the site asks for no cluster and no workers."""
    if small and not (ray.address or ray.data_workers):
        yield OneProcess()
        return
    from k3.data.ray_flow import RayFlow

    with ray_session(ray.address, ray.data_workers):
        yield RayFlow.of(ray.data_workers)


def is_small(files: Iterable[File]) -> bool:
    return sum(file.size * (PACKED if file.packed else 1) for file in files) <= SMALL
