"""Turns a plan into a run, and ends it."""

import time
from datetime import UTC, datetime

import psutil

from k3.artifacts.store import Store
from k3.artifacts.volume import StoreFault, Volume
from k3.errors import UserError
from k3.launch.checks import check_site
from k3.launch.models import find_run
from k3.lineage.environment import environment
from k3.lineage.update import REPORT
from k3.report.account import sources_of
from k3.report.page import render, report_path, save
from k3.stages.graph import stages
from k3.stages.identity import IMPORT
from k3.stages.journal import Entry, Journal
from k3.stages.run import Plan, Run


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
        Journal(Volume(site.store_url)).open(
            Entry(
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
