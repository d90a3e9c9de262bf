"""What is checked before any training, and the start and end of a run."""

import importlib.util
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, product
from pathlib import Path

import psutil

from k3.config import load_recipe, load_site
from k3.config.compute import objections
from k3.config.inputs import require_plug_ins
from k3.config.model import ModelConfig
from k3.config.recipe import Recipe
from k3.config.rl import PairsConfig
from k3.config.site import ON_RANKS, Site
from k3.config.supervised import SFTConfig
from k3.envs.task import tasks_of
from k3.errors import UserError
from k3.lineage.outbox import REPORT, Misconfigured
from k3.lineage.sources import environment
from k3.local import ON_CLUSTER
from k3.pipeline.graph import Stage, efforts, stages, workloads
from k3.pipeline.keys import IMPORT, bundled
from k3.pipeline.models import CONFIG, find_run, source_folder
from k3.pipeline.planning import cached, check_entries, known_shape
from k3.pipeline.report.page import render, report_path, save
from k3.pipeline.report.summary import sources_of
from k3.pipeline.run import Journal, Plan, Run, RunRecord
from k3.pipeline.sizing.cost import gpus_here
from k3.pipeline.sizing.estimate import StageEstimate, Start
from k3.pipeline.sizing.proposals import overrides, propose
from k3.records.storage import Storage, StoreFault
from k3.records.store import Store

TRIED_RECORDS = 20_000
"""Of each source of conversations. SFT itself reads them all before its first step."""


def check_site(plan: Plan) -> None:
    """Whether the site, the model and the user's files can carry the plan out."""
    if ON_CLUSTER:
        _check_registration(plan.site)
    if plan.recipe is None:
        return
    require_plug_ins(plan.recipe)
    if not ON_CLUSTER:
        _check_machine(plan.site)
        for name in filter(plan.site.entries, plan.wanted):
            _check_ranks(plan.site, name)
            _check_machine(plan.site.at(name), f"stages.{plan.site.entries(name)[-1]}")
    loads, done = workloads(plan.recipe), {*plan.imports, *cached(plan)}
    to_run = [step.stage for name, step in plan.steps().items() if name in loads.keys() - done]
    if not to_run:
        return
    # The first stage that trains reads its own files at once.
    for stage in to_run[1:]:
        _try_files(stage)
    folder = starting_folder(plan)
    if folder:
        check_model(plan.recipe, plan.site, folder, to_run)
    if start := starting_model(plan.recipe, folder):
        for stage in to_run:
            _check_engine(start.shape, plan.site.at(stage.name), bool(loads[stage.name].sampled))
        estimate = StageEstimate(plan.recipe, start, plan.site, [s.name for s in to_run], None)
        if misfit := estimate.misfit():
            raise UserError(
                f"{plan.recipe.name} does not fit the site: {misfit}; {_advice(estimate)}. "
                "`k3 plan` proposes a mesh for every stage, and the site's hardware.memory sets "
                "what a device is taken to have"
            )


def _advice(estimate: StageEstimate) -> str:
    name = estimate.misfits()[0]
    if not (compute := propose(estimate, [name]).get(name)):
        return "no mesh of such devices fits it"
    ranks, entry = compute.parallel.ranks, overrides(compute, estimate.sites[name])
    devices = "one device" if ranks == 1 else f"{ranks:,} devices"
    return f"it fits on {devices} with `stages: {{{name}: {entry}}}`"


def adaptations(name: str, site: Site) -> list[str] | None:
    """The overrides with which a recipe passes `check_site`; None if it is too large for the site.

    Nothing is fetched, so a `transformers` model is taken to fit, and only a cluster is sized.
    """
    recipe, compute, sets = load_recipe(name, files_must_exist=False), site.compute, []
    start, parallel = starting_model(recipe, None), compute.parallel
    model = start.shape if start and isinstance(start.shape, ModelConfig) else None
    try:
        check_entries(site, stages(recipe))
    except UserError:  # The site was written for another recipe.
        return None
    if model and compute.engine.name == "vllm" and objections(model, compute.engine.vllm):
        sets.append("site.compute.engine.name=builtin")
    whole = parallel.data == parallel.ranks and not parallel.offload
    if parallel.objection(model.layers, model.moe.experts) if model else not whole:
        axes = "expert: 1, context: 1, pipeline: 1, virtual_stages: 1, offload: false"
        sets.append(f"site.compute.parallel={{data: {parallel.ranks}, {axes}}}")
    if start and site.flyte:
        adapted = load_site(site.model_dump_json(), sets)
        if StageEstimate(recipe, start, adapted, stages(recipe), None).misfit():
            return None
    return sets


def starting_folder(plan: Plan) -> Path | None:
    """That of the model that a run starts from, perhaps without weights. None if it is unknown."""
    store, base = Store(plan.site.store_url), plan.recipe and plan.recipe.base
    for source in plan.imports.values():
        return source_folder(source, weights=False)
    for manifest in map(store.get, reversed(plan.given.values())):
        if CONFIG in manifest.files:
            small = {n: d for n, d in manifest.files.items() if not n.endswith(".safetensors")}
            return store.volume.get(manifest.address, small)
    return source_folder(base, weights=False) if base and (base.path or base.revision) else None


def starting_model(recipe: Recipe, folder: Path | None) -> Start | None:
    """What sizes a run. The released K3 is stored as MXFP4."""
    if folder is None:
        return Start(shape, bool(recipe.base)) if (shape := known_shape(recipe)) else None
    from k3.checkpoint import hub
    from k3.checkpoint.description import read_description

    if hub.is_published(folder):
        return Start(folder)
    description = read_description(folder)
    return Start(description.model, description.packed)


def check_model(recipe: Recipe, site: Site, folder: Path, to_run: Sequence[Stage]) -> None:
    """What a published model cannot do shows in its config and its chat template."""
    from k3.chat import load_renderer, prove
    from k3.checkpoint import hub
    from k3.model import Quantization

    if not hub.is_published(folder):
        return
    from k3.checkpoint import published

    configs = [getattr(stage.settings, "config", stage.settings) for stage in to_run]
    asked = [qat for stage in to_run if (qat := getattr(stage.settings, "qat", None))]
    rounds = bool(asked) or any(stage.name == "quantize" for stage in to_run)
    rounding = Quantization(weights=rounds, activations=any(qat.activations for qat in asked))
    loras = [lora for config in configs if (lora := getattr(config, "lora", None))]
    for parallel in dict.fromkeys(site.at(stage.name).compute.parallel for stage in to_run):
        published.check(folder, parallel, rounding, loras)
    if recipe.sft and recipe.sft.balance:
        raise UserError("sft.balance: Quantile Balancing needs K3's routers")
    if any(stage.kind == "draft" for stage in to_run):
        from k3.infer.hf import require_draftable

        base = recipe.base
        name = base and base.name and f"{base.name}@{base.revision}"
        require_draftable(folder, lambda: hub.locate(name or folder))
    named = efforts(recipe)
    prove(
        load_renderer(folder), tools=_uses_tools(recipe, site), thinking=bool(named), efforts=named
    )


def _uses_tools(recipe: Recipe, site: Site) -> bool:
    for task in tasks_of(recipe.tasks):
        for problem in task.distinct("dev", 1) if task.config.envs else ():
            env, _ = problem.start(site.compute.sandbox)
            with env:
                if env.tools:
                    return True
    return False


def _try_files(stage: Stage) -> None:
    from k3.data.read import conversations, records  # The readers take long to import.
    from k3.data.read.fields import Broken

    config = getattr(stage.settings, "config", stage.settings)
    if isinstance(config, PairsConfig):
        conversations.read_pairs(config.pairs, config.columns)
    for own in config.files if isinstance(config, SFTConfig) else ():
        reading = records.Reading(own.columns)
        found = records.source_records(own.path, reading.keys(conversations.KEYS))
        read = records.parsed(found, conversations.conversation_of, "not a conversation", reading)
        tried = list(islice(read, TRIED_RECORDS))
        broken = [str(record) for record in tried if isinstance(record, Broken)]
        # The start of a longer source says little of the share of the whole that is broken.
        share = own.max_broken if len(tried) < TRIED_RECORDS else 1
        records.check_broken(own.path, len(broken), len(tried), "".join(broken[:1]), share)


def _check_engine(model: ModelConfig | Path, site: Site, samples: bool) -> None:
    engine = site.compute.engine
    if not (samples and engine.name == "vllm"):
        return
    if isinstance(model, ModelConfig) and (causes := objections(model, engine.vllm)):
        raise UserError(f"the site's compute.engine.name is vllm, and {'; '.join(causes)}")
    if cause := engine.vllm.objection(site.compute.parallel):
        raise UserError(cause)


def _check_registration(site: Site) -> None:
    """A run may bring its own site, but the containers are those of the registered one."""
    registered = load_site()
    if site.flyte is None or registered.flyte is None:
        raise UserError(
            "on a cluster, a run's site and the one that the tasks were registered with, K3_SITE, "
            "both need a `flyte` section"
        )
    for entry, kind in product(("", *site.stages, *registered.stages), ON_RANKS):
        asked, given = _layout(site.at(entry, kind)), _layout(registered.at(entry, kind))
        if asked != given:
            raise UserError(
                f"the site has {asked}{entry and f' for {entry}'}, and the tasks were registered "
                f"with {given}; register them again with this site as K3_SITE"
            )
    if site.flyte != registered.flyte.model_copy(update={"console": site.flyte.console}):
        logging.getLogger(__name__).warning(
            "the site's `flyte` section differs from the registered one, whose containers this "
            "run gets; register the tasks again to change them"
        )


def _layout(site: Site) -> str:
    compute = site.compute
    return f"{compute.parallel.ranks} {compute.device} ranks on {compute.parallel.nodes} nodes"


def _check_ranks(site: Site, stage: str) -> None:
    """torchrun starts its processes once, for the whole run."""
    own, started = site.at(stage).compute.parallel, site.compute.parallel
    under_torchrun = "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if under_torchrun and own.ranks > 1 and _layout(site.at(stage)) != _layout(site):
        raise UserError(
            f"the site's `stages` give {stage} {own.ranks} ranks on {own.nodes} nodes, and "
            f"torchrun started {started.ranks} on {started.nodes}; stop before it with --until, "
            "and start again with its mesh as the site's compute.parallel"
        )


def _check_machine(site: Site, section: str = "compute") -> None:
    compute = site.compute
    if compute.parallel.nodes > 1 and (site.flyte or "WORLD_SIZE" not in os.environ):
        how = "launch it on its Flyte cluster" if site.flyte else "start k3 on each with torchrun"
        raise UserError(f"the site's {section}.parallel.nodes is {compute.parallel.nodes}; {how}")
    if compute.parallel.ranks > 1 and not importlib.util.find_spec("deepspeed"):
        raise UserError(
            f"the site's {section}.parallel makes {compute.parallel.ranks} ranks, which needs "
            "deepspeed; install k3's `cluster` extra: pip install '.[cluster]'"
        )
    if compute.device != "cpu":
        needed = max(site.gpus("training"), int(compute.device.partition(":")[2] or 0) + 1)
        if needed > (found := gpus_here()):
            raise UserError(
                f"the site's compute.device is {compute.device}, with {site.gpus('training')} "
                f"ranks on this machine; PyTorch sees {found} GPUs"
            )


def begin(plan: Plan, site_name: str) -> Run:
    recipe, site = plan.recipe, plan.site
    check_site(plan)
    if recipe and ON_CLUSTER:
        # Only this first task need see the folder that the recipe lies in.
        plan = plan.model_copy(update={"recipe": bundled(recipe)})
    run = Run(id=datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f"), plan=plan, site_name=site_name)
    launched = psutil.Process().create_time()
    config = recipe.model_dump(mode="json", exclude={"modules"}) if recipe else {}
    names = [n for n in (stages(recipe) if recipe else [IMPORT]) if n in plan.given | plan.wanted]
    names = list(plan.wanted) if plan.trial else names
    log = run.log(strict=True)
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
    except Misconfigured:
        # Where only the artifacts were refused, MLflow has a run by now.
        with suppress(Misconfigured):
            log.flush("FAILED")
        raise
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
    log.outbox.catch_up()
    save(page, report_path(run.id))
