"""Where environments run: on threads of this process, or on Ray actors."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from k3.config.compute import RayConfig
from k3.config.sandbox import SandboxConfig
from k3.envs import Content, InfrastructureError, Problem, Step
from k3.envs.guard import DaemonPool
from k3.envs.play import Session
from k3.records.message import Message, Tool
from k3.workers import future_of, ray_session

ACTOR_THREADS = 4
"""So that one slow tool does not hold up an actor's other episodes."""
PARTING_SECONDS = 2.0
"""How long a run that fails or is stopped waits for environments, which may be hanging."""


@dataclass(frozen=True)
class Answer:
    step: Step
    tools: tuple[Tool, ...] = ()


class EnvHost:
    """Holds the sessions of open episodes, by key. One that ends or fails is closed."""

    def __init__(self, sandbox: SandboxConfig | None) -> None:
        self._sandbox = sandbox
        self._sessions: dict[int, Session] = {}

    def start(self, key: int, problem: Problem) -> Answer:
        session = self._sessions[key] = Session(problem, self._sandbox)
        return Answer(Step(tuple(session.opening), fresh=True), session.env.tools)

    def step(self, key: int, reply: Message, well_formed: bool, last: bool) -> Answer:
        session = self._session(key)
        try:
            step = session.answer(reply, well_formed=well_formed, last=last)
            return Answer(step, session.env.tools if step.fresh else ())
        finally:
            if session.ended:
                self.end(key)

    def end(self, key: int) -> Answer:
        if session := self._sessions.pop(key, None):
            session.close()
        return Answer(Step())

    def snapshot(self, key: int) -> Content:
        return self._session(key).snapshot()

    def resume(self, key: int, problem: Problem, snapshot: Content) -> None:
        self._sessions[key] = Session(problem, self._sandbox, snapshot)

    def close(self) -> None:
        for key in list(self._sessions):
            self.end(key)

    def _session(self, key: int) -> Session:
        if key not in self._sessions:
            raise InfrastructureError("the episode was lost when its worker restarted")
        return self._sessions[key]


class Hosts(Protocol):
    def __call__(self, method: Callable[..., Any], key: int, /, *arguments: Any) -> Future[Any]:
        """Calls a method of the `EnvHost` that has the episode `key`, and does not wait."""


@contextmanager
def open_hosts(
    sandbox: SandboxConfig | None, ray: RayConfig | None = None, threads: int | None = None
) -> Iterator[Hosts]:
    """Each actor, or this process, runs up to `threads` calls at once."""
    if ray and ray.rollout_workers:
        opened = _actors(sandbox, ray.address, ray.rollout_workers, threads or ACTOR_THREADS)
    else:
        # No more than there are cores: programs that crowd each other would pass their time limits.
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        opened = _threads(sandbox, threads or max(2, cores))
    with opened as hosts:
        yield hosts


@contextmanager
def _threads(sandbox: SandboxConfig | None, threads: int) -> Iterator[Hosts]:
    host, pool = EnvHost(sandbox), DaemonPool("k3-env", threads)
    patience: float | None = PARTING_SECONDS
    try:
        yield lambda method, key, *arguments: pool.submit(method, host, key, *arguments)
        patience = None
    finally:
        pool.close(patience)
        host.close()


class _Actor:
    def __init__(self, sandbox: SandboxConfig | None, paths: list[str]) -> None:
        # A user's environment is found where the trainer found it.
        sys.path += [path for path in paths if path not in sys.path]
        self._host = EnvHost(sandbox)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(*arguments)


@contextmanager
def _actors(
    sandbox: SandboxConfig | None, address: str | None, workers: int, threads: int
) -> Iterator[Hosts]:
    import ray
    from ray.exceptions import RayError

    def call(method: Callable[..., Any], key: int, /, *arguments: Any) -> Future[Any]:
        sent = actors[key % workers].call.remote(method.__name__, key, *arguments)
        return future_of(sent, "a rollout worker")

    with ray_session(address, workers):
        # An actor reserves no core, so a small cluster runs slowly where it would wait for ever.
        declared: Any = ray.remote(_Actor)
        declared = declared.options(
            num_cpus=0,
            max_concurrency=threads,
            max_restarts=-1,
            # A call waits for a restart. The episode is gone by then, so no step runs twice.
            max_task_retries=1,
            scheduling_strategy="SPREAD",
        )
        actors = [declared.remote(sandbox, sys.path) for _ in range(workers)]
        try:
            ray.get([actor.call.remote("close") for actor in actors])
        except RayError as error:
            raise InfrastructureError(f"a rollout worker did not start: {error}") from error
        try:
            yield call
        finally:
            ray.wait([a.call.remote("close") for a in actors], num_returns=workers, timeout=30)
            for actor in actors:
                ray.kill(actor)
