"""Whether a site can carry a plan out, and the start and end of its run."""

import importlib.util
import os
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil

from k3.config import load_site
from k3.config.compute import objections
from k3.config.inputs import require_plug_ins
from k3.config.model import ModelConfig
from k3.config.site import Site
from k3.errors import UserError
from k3.lineage.outbox import REPORT
from k3.lineage.sources import environment
from k3.local import ON_CLUSTER
from k3.pipeline.graph import stages, workloads
from k3.pipeline.keys import IMPORT
from k3.pipeline.models import CONFIG, find_run
from k3.pipeline.planning import cached
from k3.pipeline.report.page import render, report_path, save
from k3.pipeline.report.summary import sources_of
from k3.pipeline.run import Journal, Plan, Run, RunRecord
from k3.pipeline.sizing.cost import gpus_here
from k3.pipeline.sizing.estimate import StageEstimate
from k3.records.storage import Storage, StoreFault
from k3.records.store import Store

# Whether a site can carry a plan out. A run asks before any work starts.


def check_site(plan: Plan) -> None:
    if ON_CLUSTER:
        _check_registration(plan.site)
    if plan.recipe is None:
        return
    require_plug_ins(plan.recipe)
    loads = workloads(plan.recipe)
    stages = (plan.wanted.keys() & loads.keys()) - plan.imports.keys() - cached(plan).keys()
    if not ON_CLUSTER:
        _check_machine(plan.site)
    if stages and (model := _model(plan) or plan.recipe.model):
        engine = plan.site.compute.engine
        samples = engine.name == "vllm" and any(loads[stage].sampled for stage in stages)
        if samples and (causes := objections(model, engine.vllm)):
            raise UserError(f"the site's compute.engine.name is vllm, and {'; '.join(causes)}")
        if samples and engine.vllm.tensor_parallel > 1 and plan.site.compute.parallel.ranks > 1:
            raise UserError(
                "each rank samples on its own GPU, so a site with several ranks needs "
                "compute.engine.vllm.tensor_parallel to be 1"
            )
        estimate = StageEstimate(plan.recipe, model, plan.site, stages, None)
        if misfit := estimate.misfit():
            raise UserError(
                f"{plan.recipe.name} does not fit the site: {misfit}; "
                f"{estimate.advice(estimate.proposal())}. `k3 plan` shows the estimate, and the "
                "site's hardware.memory sets what a device is taken to have"
            )


def _check_registration(site: Site) -> None:
    """A run may bring its own site, but the containers are those of the registered one."""
    registered = load_site()
    if site.flyte is None or registered.flyte is None:
        raise UserError(
            "on a cluster, a run's site and the one that the tasks were registered with, K3_SITE, "
            "both need a `flyte` section"
        )
    if _layout(site) != _layout(registered):
        raise UserError(
            f"the site has {_layout(site)}, and the tasks were registered with "
            f"{_layout(registered)}; register them again with this site as K3_SITE"
        )


def _layout(site: Site) -> str:
    compute = site.compute
    return f"{compute.parallel.ranks} {compute.device} ranks on {compute.parallel.nodes} nodes"


def _check_machine(site: Site) -> None:
    compute = site.compute
    if compute.parallel.nodes > 1 and (site.flyte or "WORLD_SIZE" not in os.environ):
        how = "launch it on its Flyte cluster" if site.flyte else "start k3 on each with torchrun"
        raise UserError(f"the site's compute.parallel.nodes is {compute.parallel.nodes}; {how}")
    if compute.parallel.ranks > 1 and not importlib.util.find_spec("deepspeed"):
        raise UserError(
            f"the site's compute.parallel makes {compute.parallel.ranks} ranks, which needs "
            "deepspeed; install k3's `cluster` extra: pip install '.[cluster]'"
        )
    if compute.device != "cpu":
        needed = max(site.gpus("training"), int(compute.device.partition(":")[2] or 0) + 1)
        if needed > (found := gpus_here()):
            raise UserError(
                f"the site's compute.device is {compute.device}, with {site.gpus('training')} "
                f"ranks on this machine; PyTorch sees {found} GPUs"
            )


def _model(plan: Plan) -> ModelConfig | None:
    """The shape of the model that a run in the middle starts from, without its weights."""
    from k3.checkpoint import read_config

    for folder in plan.imports.values():
        return read_config(folder)
    volume = Store(plan.site.store_url).volume
    for address in reversed(plan.given.values()):
        if raw := volume.read(f"{address}/{CONFIG}"):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, CONFIG).write_bytes(raw)
                return read_config(scratch)
    return None


# Turns a plan into a run, and ends it.


def begin(plan: Plan, site_name: str) -> Run:
    recipe, site = plan.recipe, plan.site
    check_site(plan)
    run = Run(id=datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f"), plan=plan, site_name=site_name)
    launched = psutil.Process().create_time()
    config = recipe.model_dump(mode="json") if recipe else {}
    names = [n for n in (stages(recipe) if recipe else [IMPORT]) if n in plan.given | plan.wanted]
    names = list(plan.wanted) if plan.trial else names
    log = run.log()
    compute = site.compute.model_dump(mode="json")
    log.describe(config | {"compute": compute})
    log.note_environment()
    parents = {
        name: [parent for parent in dict.fromkeys(step.stage.parents.values()) if parent in names]
        for name, step in plan.steps().items()
    }
    try:
        log.flush("RUNNING")
        Journal(Storage(site.store_url)).open(
            RunRecord(
                id=run.id,
                startup_seconds=time.time() - launched,
                launched=launched,
                recipe=config,
                compute=compute,
                environment=environment(),
                stages=names,
                parents=parents,
                wanted=plan.wanted,
                chosen=plan.given | plan.kept,
            )
        )
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"cannot write to {error.filename}: {error.strerror}") from error
    except StoreFault as error:
        raise UserError(f"{error}; check the site's `store` and its credentials") from error
    return run


def end(run: Run) -> None:
    store = Store(run.plan.site.store_url)
    Journal(store.volume).close(run.id)
    with run.log() as log:
        entry = find_run(store, run.id)
        page = render(store, entry)
        log.attach(REPORT, page)
        log.read_sources(sources_of(store, entry))
        # MLflow's table of runs then sets the results beside the recipes.
        log.conclude(run.outcomes["evaluate"].metrics if "evaluate" in run.outcomes else {})
    log.courier.catch_up()
    save(page, report_path(run.id))
