"""The size and the speed of a site's device: what the site says, or else what this machine has."""

from contextlib import suppress
from pathlib import Path

import psutil

from k3.config.flyte import ON_RANKS, Kind
from k3.config.hardware import in_bytes
from k3.config.site import Site

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def gpus_here() -> int:
    import torch

    return torch.cuda.device_count()


def capacity(site: Site, kind: Kind) -> int | None:
    """In bytes; None if the GPU is elsewhere. On a CPU, a node's ranks share its memory."""
    compute = site.compute
    if site.hardware.memory:
        return in_bytes(site.hardware.memory)
    if compute.device == "cpu":
        host = in_bytes(site.flyte.container(kind).memory) if site.flyte else _host_memory()
        return host * compute.parallel.nodes // compute.parallel.ranks if kind in ON_RANKS else host
    if not _is_here(site):
        return None
    import torch

    return int(torch.cuda.get_device_properties(compute.device).total_memory)


def peak_rate(site: Site) -> float | None:
    """In FLOP/s; None if the GPU is elsewhere. On a CPU, a node's ranks share its cores."""
    compute = site.compute
    if site.hardware.tflops:
        return site.hardware.tflops * 1e12
    if not _is_here(site):
        return None
    from k3.model.device import prepare
    from k3.model.peak import peak_flops

    rate = peak_flops(prepare(compute), compute.precision)
    shared = compute.device == "cpu" and not compute.threads
    return rate * compute.parallel.nodes / compute.parallel.ranks if shared else rate


def _is_here(site: Site) -> bool:
    device = site.compute.device
    return device == "cpu" or int(device.partition(":")[2] or 0) < gpus_here()


def _host_memory() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for file in CGROUP_LIMITS:
        # Without a limit, the file is missing or says `max`.
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
