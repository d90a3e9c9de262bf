"""Starts the replicas and the HTTP server, and stops them."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import torch
from aiohttp import web

from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.config.compute import Compute
from k3.errors import UserError
from k3.serve.api import Access, Api
from k3.serve.plans import Planner
from k3.serve.replica import Replica, ReplicaRouter
from k3.serve.worker import RayHost, ThreadHost, WorkerHost, overlook_imports
from k3.workers import ray_session

GRACE_SECONDS = 10.0
"""How long open requests may go on once the server is told to stop."""


@asynccontextmanager
async def serving(
    hosts: Sequence[WorkerHost],
    folder: Path,
    compute: Compute,
    access: Access,
    listener: socket.socket,
) -> AsyncIterator[ReplicaRouter]:
    replicas = [Replica(str(index), host, compute) for index, host in enumerate(hosts)]
    router = ReplicaRouter(replicas, compute.engine.serve)
    sees = not hub.is_published(folder) and bool(hub.read_options(folder).get("vision_config"))
    api = Api(router, Planner(load_renderer(folder), compute, sees), access)
    runner = web.AppRunner(
        api.application(),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=GRACE_SECONDS,
    )
    await runner.setup()
    supervisors = []
    try:
        await asyncio.gather(*(replica.start() for replica in replicas))
        supervisors = [asyncio.create_task(replica.supervise()) for replica in replicas]
        await web.SockSite(runner, listener, backlog=1024).start()
        yield router
    finally:
        await runner.cleanup()
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)
        for host in hosts:
            host.stop()


def serve(
    folder: Path,
    compute: Compute,
    access: Access,
    listener: socket.socket,
    *,
    replicas: int,
    draft: bool,
    ready: Callable[[], None],
) -> None:
    """Until SIGINT or SIGTERM. One replica is a thread of this process, and several are actors."""
    on_ray = replicas > 1 or compute.ray.address is not None

    # One core is left to HTTP: the threads of a kernel all wait for one that was set aside.
    threads = compute.threads or max(1, (torch.get_num_threads() - 1) // replicas)
    compute = compute.model_copy(update={"threads": threads})

    async def run(hosts: Sequence[WorkerHost]) -> None:
        async with serving(hosts, folder, compute, access, listener):
            stopped = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopped.set)
            ready()
            await stopped.wait()

    with ray_session(compute.ray.address) if on_ray else nullcontext():
        hosts = _actors(folder, compute, draft, replicas) if on_ray else None
        overlook_imports()
        asyncio.run(run(hosts or [ThreadHost(folder, compute, draft)]))


def _actors(folder: Path, compute: Compute, draft: bool, count: int) -> Sequence[WorkerHost]:
    import ray

    # Ray shows each actor its own GPUs, numbered from zero.
    own = compute.model_copy(update={"device": compute.device.partition(":")[0]})
    hosts = [RayHost(folder, own, draft) for _ in range(count)]
    wanted, found = count * hosts[0].gpus, ray.cluster_resources().get("GPU", 0)
    if wanted > found:
        raise UserError(f"--replicas {count} needs {wanted} GPUs, and Ray has {found:g}")
    return hosts
