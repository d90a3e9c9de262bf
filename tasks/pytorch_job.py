"""A task of several nodes, and how it fails.

When one rank fails, all others fail for want of it, and Flyte reads whichever pod reports last. So
a rank with an error of its own leaves it in the attempt's folder, and every pod reports that one.
If none was left, a pod or a rank was lost, and Flyte may try again.
"""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exception
from typing import Any, Literal, Self

from flytekit import FlyteContextManager
from flytekit.core.base_task import IgnoreOutputs
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.extend import TaskPlugins
from flytekitplugins.kfpytorch import CleanPodPolicy, Elastic, RunPolicy
from flytekitplugins.kfpytorch.task import PytorchElasticFunctionTask
from torch.distributed import DistError

from k3.config.compute import ParallelConfig
from k3.errors import UserError, causes
from k3.records.manifest import Record

_GLOO = re.compile(r"gloo/transport|Gloo connectFullMesh|Connection (closed|reset) by peer")
"""Unlike NCCL and the rendezvous, gloo raises a plain `RuntimeError`."""


class PyTorchJob(Elastic):  # type: ignore[misc]
    @classmethod
    def of(cls, parallel: ParallelConfig) -> Self:
        wait = int(parallel.timeout_seconds)
        return cls(
            nnodes=parallel.nodes,
            nproc_per_node=parallel.ranks // parallel.nodes,
            max_restarts=parallel.restarts,
            # Pods start one by one, some on nodes that must first boot and pull the image.
            rdzv_configs={"timeout": wait, "join_timeout": wait, "read_timeout": wait},
            increase_shared_mem=False,
            # The survivors of a failed job would else hold their GPUs until that time-out.
            run_policy=RunPolicy(clean_pod_policy=CleanPodPolicy.RUNNING),
        )


class RankFailed(Exception):
    """Trying again would not help."""


class _Cause(Record):
    version: Literal[1] = 1
    message: str
    recoverable: bool


class _Agent(PytorchElasticFunctionTask):  # type: ignore[misc]
    """The process that starts a pod's ranks."""

    def execute(self, **inputs: Any) -> Any:
        try:
            return super().execute(**inputs)
        except IgnoreOutputs:
            raise
        except Exception as error:
            if (cause := _first_cause()) is None:
                raise FlyteRecoverableException(f"a pod or a rank was lost: {error!r}") from error
            kind = FlyteRecoverableException if cause.recoverable else RankFailed
            raise kind(cause.message) from None


TaskPlugins.register_pythontask_plugin(PyTorchJob, _Agent)


@contextmanager
def keeping_the_cause() -> Iterator[None]:
    """Around a rank's work. Its agent restarts it after any error, also one that would recur."""
    if (cause := _first_cause()) and not cause.recoverable:
        raise RankFailed(cause.message)
    try:
        yield
    except Exception as error:
        if not any(map(_lost_a_peer, causes(error))):
            recoverable = isinstance(error, FlyteRecoverableException)
            plain = recoverable or isinstance(error, UserError)
            message = str(error.args[0]) if plain else "".join(format_exception(error))
            files, folder = _causes()
            files.makedirs(folder, exist_ok=True)
            files.pipe_file(
                f"{folder}/{time.time_ns():020}-{uuid.uuid4().hex[:8]}.json",
                _Cause(message=message, recoverable=recoverable).model_dump_json().encode(),
            )
        raise


def _lost_a_peer(error: BaseException) -> bool:
    is_gloo = type(error) is RuntimeError and _GLOO.search(str(error))
    return isinstance(error, DistError) or bool(is_gloo)


def _first_cause() -> _Cause | None:
    """One that would recur comes before any that may pass."""
    files, folder = _causes()
    files.invalidate_cache()
    written = (files.cat_file(path) for path in sorted(files.find(folder)))
    found = (_Cause.model_validate_json(raw) for raw in written if raw)
    return min(found, key=lambda cause: cause.recoverable, default=None)


def _causes() -> tuple[Any, str]:
    """Flyte gives all pods of one attempt, and no others, the same prefix."""
    access = FlyteContextManager.current_context().file_access
    folder = f"{access.raw_output_prefix.rstrip('/')}/k3-errors"
    return access.get_filesystem_for_path(folder), folder
