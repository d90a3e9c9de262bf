"""Tries what a run on a site will need, each thing for real and at a tiny size."""

import os
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from k3.config.compute import MLA_SIZES, Compute
from k3.config.model import ModelConfig
from k3.config.section import needs_extra
from k3.config.site import Kind, Site, in_bytes
from k3.errors import UserError, visible
from k3.pipeline.ranks import call_on_ranks, clean_device
from k3.records.manifest import Record
from k3.records.storage import Storage
from k3.sandbox import open_sandbox

if TYPE_CHECKING:
    from k3.model import K3

PATIENCE_SECONDS = 120.0
SMALL_MODEL = ModelConfig.model_validate(
    {
        "vocab_size": 1024,
        "width": 128,
        "layers": 4,
        "block_size": 2,
        "dense_hidden": 256,
        # The official head sizes, which vLLM demands, and heads for each of its GPUs.
        "kda": {"heads": 8, "head_dim": 128},
        "mla": {"heads": 8, "q_rank": 128, **MLA_SIZES},
        "moe": {"experts": 8, "chosen": 2, "shared": 1, "hidden": 128, "latent": 128},
    }
)


class Finding(Record):
    check: str
    ok: bool
    detail: str
    """What was seen; of a failure, also its remedy."""

    def __str__(self) -> str:
        return f"{'ok' if self.ok else 'FAILED':<8}{self.check:<20} {visible(self.detail)}"


def examine(site: Site, checks: Iterable[str]) -> list[Finding]:
    findings = []
    for name in checks:
        attempt, remedy = CHECKS[name]
        clean_device()
        try:
            ok, detail = True, attempt(site)
        except UserError as error:  # It names its own remedy.
            ok, detail = False, str(error)
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            ok, detail = False, f"{type(error).__name__}: {cause}; {remedy}"
        findings.append(Finding(check=name, ok=ok, detail=detail))
    return findings


def examine_entry(site: Site, entry: str) -> list[Finding]:
    """The checks that read what this entry of the site's `stages` overrides."""
    checks = [check for key, check in OVERRIDDEN.items() if key in site.stages.get(entry, ())]
    findings = examine(site.at(entry), checks)
    return [found.model_copy(update={"check": f"{entry}: {found.check}"}) for found in findings]


def examine_here(site: Site) -> list[Finding]:
    """Of a cluster, this machine can try only what it shares with the containers."""
    if site.flyte:
        return examine(site, SHARED)
    return examine(site, CHECKS) + [f for entry in site.stages for f in examine_entry(site, entry)]


@contextmanager
def _probe(site: Site) -> Iterator[tuple[Storage, str]]:
    storage, folder = Storage(site.store_url), f"leases/doctor-{uuid.uuid4().hex}"
    try:
        yield storage, folder
    finally:
        storage.remove(folder)


def _store(site: Site) -> str:
    with _probe(site) as (storage, folder):
        storage.write(f"{folder}/file", folder)
        if storage.read(f"{folder}/file") != folder.encode() or storage.names(folder) != ["file"]:
            raise UserError("a file that was written is not there at once; choose another store")
    return f"wrote, read, listed and deleted a file in {storage.url('')}"


def _conditional_writes(site: Site) -> str:
    """Leases rest on these, and in a folder on file locks."""
    with _probe(site) as (storage, folder):
        name = f"{folder}/lease"
        if storage.is_local:
            try:
                with FileLock(storage.local(name)), FileLock(storage.local(name), blocking=False):
                    raise UserError("two holders got one file lock; mount the store with locking")
            except Timeout:
                return "a file lock keeps a second holder out"
        if [storage.create(name, text) for text in ("first", "second")] != [True, False]:
            raise UserError(
                "the store ignores If-None-Match, so two tasks could hold one lease; "
                "upgrade it, or choose one with conditional writes"
            )
    return "of two writers of one name, the second is refused"


def _mlflow(site: Site) -> str:
    from k3.lineage.sources import public
    from k3.lineage.tracker import round_trip

    text = uuid.uuid4().hex
    copy, place = round_trip(site.mlflow_uri, text)
    if copy != text:
        raise UserError("an artifact came back changed; check the server's artifact store")
    if site.flyte and site.mlflow_uri.startswith("http") and place.startswith(("/", "file:")):
        raise UserError(
            f"artifacts go to {place} on each task's own disk, and end with it; "
            "start the server with --artifacts-destination"
        )
    return f"logged a run, and read its artifact back from {public(place)}"


def _devices(site: Site) -> str:
    import torch

    from k3.model.device import prepare

    compute, device = site.compute, prepare(site.compute)
    torch.ones(8, 8, device=device).matrix_power(2).sum().item()
    if device.type == "cpu":
        return f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads of the CPU"
    gpu = torch.cuda.get_device_properties(device)
    if compute.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"{gpu.name} has no bf16; set compute.precision to fp32")
    if site.hardware.memory and in_bytes(site.hardware.memory) > gpu.total_memory:
        raise UserError(
            f"runs are planned for {site.hardware.memory}, and {gpu.name} has less; "
            f"set hardware.memory to {gpu.total_memory // 2**30}Gi"
        )
    free = torch.cuda.mem_get_info(device)[0] / 2**30
    count = torch.cuda.device_count()
    return f"PyTorch {torch.__version__} on {count} × {gpu.name}, with {free:.0f} GiB free"


def _collectives(site: Site) -> str:
    parallel = site.compute.parallel
    if parallel.ranks == 1:
        return "one rank needs none"
    if parallel.ranks != int(os.environ.get("WORLD_SIZE", parallel.ranks)):
        raise UserError(f"torchrun started another number of ranks than these {parallel.ranks}")
    hasty = parallel.model_copy(update={"timeout_seconds": PATIENCE_SECONDS})
    compute = site.compute.model_copy(update={"parallel": hasty})
    return call_on_ranks(compute, partial(_exchange, compute))


def _exchange(compute: Compute) -> str:
    import torch
    from torch import distributed

    with needs_extra("cluster", "training on several ranks"):
        import k3.model.parallel.zero  # noqa: F401
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    own = torch.full((ranks, 1024), float(rank), device=compute.device)
    total, received = own.clone(), torch.empty_like(own)
    distributed.all_reduce(total)
    distributed.all_to_all_single(received, own)
    right = total.eq(sum(range(ranks))).all() and received[:, 0].tolist() == [*range(ranks)]
    seen = [(socket.gethostname(), bool(right))] * ranks
    distributed.all_gather_object(seen, seen[rank])
    if wrong := [host for host, ok in seen if not ok]:
        raise RuntimeError(f"wrong values arrived on {wrong[0]}")
    hosts = ", ".join(dict.fromkeys(host for host, _ in seen))
    return f"all-reduce and all-to-all between {ranks} ranks on {hosts}"


def _model(compute: Compute) -> "K3":
    from k3.model import K3
    from k3.model.device import prepare
    from k3.model.initialize import initialize

    initialize(model := K3(SMALL_MODEL), seed=0)
    return model.to(prepare(compute))


def _kernels(site: Site) -> str:
    import torch

    from k3.kernels.dispatch import describe, select
    from k3.model.device import autocast
    from k3.records.batch import Batch
    from k3.train.next_token import cross_entropy

    compute, model = site.compute, _model(site.compute)
    batch = Batch.of([range(70), range(100, 130)]).to(model.device)
    targets = batch.tokens.long()

    def gradient() -> torch.Tensor:
        model.zero_grad()
        with autocast(compute):
            loss = cross_entropy(model, model(batch).hidden, targets, torch.ones_like(targets))
        loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    kernels = describe(compute.device)
    if kernels == "torch" and "torch" not in (compute.kernels, os.environ.get("K3_KERNELS")):
        raise UserError(
            "the C++ kernels cannot be built, and PyTorch's are several times slower; "
            "install g++, or name a compiler with OpenMP in CXX"
        )
    ours = gradient()
    select("torch")
    try:
        reference = gradient()
    finally:
        select(compute.kernels)
    error = float((ours - reference).norm() / reference.norm())
    if not error < _tolerance(compute):
        raise RuntimeError(f"a gradient through {kernels} is {error:.0%} off PyTorch's")
    return f"a small K3's gradient through {kernels} is within {error:.0e} of PyTorch's"


def _sandbox(site: Site) -> str:
    done = open_sandbox(site.compute.sandbox).python("print(6 * 7)")
    if done.stdout.strip() != b"42":
        raise RuntimeError(f"a program gave {done.report(200)!r}")
    return f"{site.compute.sandbox.backend} ran a program"


def _engine(site: Site) -> str:
    import numpy as np

    from k3.infer.engine import Request, Sampling
    from k3.infer.site import open_engine
    from k3.model.device import autocast
    from k3.records.batch import Batch

    compute, name, prompt = site.compute, site.compute.engine.name, [*range(16)]
    model = _model(compute).eval()
    [reply] = open_engine(model, compute).generate([Request(prompt, 8)], Sampling((), 0.0))
    batch = Batch.of([prompt + reply.tokens]).to(model.device)
    with autocast(compute):
        trained = model.head_log_probs(model(batch).hidden[:-1], batch.tokens[1:].long())
    gap = np.abs(trained[len(prompt) - 1 :].detach().float().cpu().numpy() - reply.log_probs).mean()
    if not gap < _tolerance(compute):
        raise RuntimeError(f"{name}'s log-probabilities are {gap:.2g} off the trainer's")
    return f"{name} sampled {len(reply.tokens)} tokens, within {gap:.0e} nats of the trainer"


def _tolerance(compute: Compute) -> float:
    """In bf16 or TF32, rounding sends some tokens to other experts."""
    return 1e-3 if (compute.device, compute.precision) == ("cpu", "fp32") else 0.2


STORE_REMEDY = "check the site's `store`, its permissions, and for S3 the AWS_* keys and endpoint"
CHECKS: dict[str, tuple[Callable[[Site], str], str]] = {
    "store": (_store, STORE_REMEDY),
    "conditional writes": (_conditional_writes, STORE_REMEDY),
    "mlflow": (_mlflow, "start the server, or correct the site's `mlflow`"),
    "devices": (_devices, "install a PyTorch that is built for this device and its driver"),
    "collectives": (
        _collectives,
        "NCCL_DEBUG=INFO shows why; name the network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME",
    ),
    "kernels": (_kernels, "set compute.kernels to torch, which is slower"),
    "sandbox": (_sandbox, "check compute.sandbox, whose backend must offer `python`"),
    "engine": (_engine, "set compute.engine.name to builtin, or else compute.kernels to torch"),
}
"""Each with the remedy for a failure that names none."""

SHARED = ("store", "conditional writes", "mlflow")
OVERRIDDEN = {"parallel": "collectives", "kernels": "kernels", "engine": "engine"}
IN_CONTAINER: dict[Kind, tuple[str, ...]] = {
    "control": (*SHARED, "sandbox"),
    "data": ("store", "mlflow"),
    "training": ("store", "mlflow", "devices", "collectives", "kernels"),
    "on_policy": ("store", "mlflow", "devices", "collectives", "kernels", "sandbox", "engine"),
    "sampling": ("store", "mlflow", "devices", "kernels", "sandbox", "engine"),
}
