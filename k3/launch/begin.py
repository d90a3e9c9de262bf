"""Turns a plan into a run."""

from datetime import UTC, datetime

from k3.artifacts.volume import Volume
from k3.config.compute import Compute
from k3.errors import UserError
from k3.lineage.tracker import start_run
from k3.local import ON_CLUSTER
from k3.stages.graph import stages
from k3.stages.identity import IMPORT
from k3.stages.journal import Entry, Journal
from k3.stages.run import Plan, Run


def begin(plan: Plan, site_name: str) -> Run:
    recipe, site = plan.recipe, plan.site
    if not ON_CLUSTER:
        _check_device(site.compute)
    run_id = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
    config = recipe.model_dump(mode="json") if recipe else {}
    params = config | {"compute": site.compute.model_dump(mode="json")}
    names = [n for n in (stages(recipe) if recipe else [IMPORT]) if n in plan.given | plan.wanted]
    try:
        tracked = start_run(site.mlflow_uri, recipe.name if recipe else IMPORT, run_id, params)
        Journal(Volume(site.store_url)).open(
            Entry(id=run_id, mlflow_run_id=tracked, recipe=config, stages=names, wanted=plan.wanted)
        )
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"cannot write to {error.filename}: {error.strerror}") from error
    return Run(id=run_id, plan=plan, site_name=site_name, mlflow_run_id=tracked)


def _check_device(compute: Compute) -> None:
    if compute.device == "cpu":
        return
    import torch

    if int(compute.device.partition(":")[2] or 0) >= (gpus := torch.cuda.device_count()):
        raise UserError(f"the site's compute.device is {compute.device}; PyTorch sees {gpus} GPUs")
