"""A site's wishes for a kind of task, as the arguments of `flytekit.task`."""

from datetime import timedelta
from typing import Any

from flytekit import Resources, Secret

from k3.config.extras import needs_extra
from k3.config.flyte import ON_RANKS, Kind
from k3.config.site import Site


def spans_nodes(site: Site, kind: Kind) -> bool:
    return site.flyte is not None and kind in ON_RANKS and site.compute.parallel.nodes > 1


def options(site: Site, kind: Kind) -> dict[str, Any]:
    # A container cannot see the site's file, so it gets the content.
    environment = {"K3_SITE": site.model_dump_json(exclude_defaults=True)}
    if (flyte := site.flyte) is None:
        return {"environment": environment}
    wants = flyte.container(kind)
    gpus = site.gpus(kind) if wants.gpu is None else wants.gpu
    resources = Resources(
        cpu=str(wants.cpu),
        mem=wants.memory,
        gpu=str(gpus) if gpus else None,
        ephemeral_storage=wants.disk,
    )
    return {
        "container_image": wants.image,
        # With equal requests and limits, Kubernetes evicts a pod last.
        "requests": resources,
        "limits": resources,
        # NCCL and Ray pass data through /dev/shm, of which a pod else gets 64 MB.
        "shared_memory": True,
        "retries": flyte.retries,
        "timeout": timedelta(hours=wants.timeout_hours),
        "interruptible": flyte.interruptible,
        "secret_requests": [
            Secret(s.group, s.key, mount_requirement=Secret.MountType.ENV_VAR, env_var=s.variable)
            for s in flyte.secrets
        ],
        "environment": flyte.environment | environment,
        "pod_template_name": flyte.pod_template,
        "task_config": _elastic(site) if spans_nodes(site, kind) else None,
        "enable_deck": True,
        "deck_fields": (),
    }


def _elastic(site: Site) -> object:
    """A PyTorchJob with a pod for each node, in which torchrun's agent starts the ranks."""
    with needs_extra("cluster", "a site of several nodes"):
        from flytekitplugins.kfpytorch import Elastic
    parallel = site.compute.parallel
    wait = int(parallel.timeout_seconds)
    return Elastic(
        nnodes=parallel.nodes,
        nproc_per_node=parallel.ranks // parallel.nodes,
        max_restarts=parallel.restarts,
        # Pods start one by one, some on nodes that must first boot and pull the image.
        rdzv_configs={"timeout": wait, "join_timeout": wait, "read_timeout": wait},
        increase_shared_mem=False,
    )
