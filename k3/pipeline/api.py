"""`k3.run`: a recipe's stages from Python, and their results."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from k3.config import load_recipe, load_site
from k3.config.load import split_sets
from k3.config.modules import reference_to, reload_edited
from k3.config.recipe import Recipe
from k3.errors import UserError
from k3.pipeline import planning
from k3.pipeline.checks import begin, end
from k3.pipeline.keys import own_modules
from k3.pipeline.report.page import report_path
from k3.pipeline.report.terminal import print_closing
from k3.pipeline.runner import run_stage


@dataclass(frozen=True)
class StageResult:
    name: str
    path: Path | str
    """The artifact's folder, or its URL in an object store."""
    metrics: dict[str, float] = field(repr=False)
    cached: bool
    warnings: list[str]


@dataclass(frozen=True)
class RunResult:
    id: str
    stages: dict[str, StageResult]
    """Parents first."""
    report: Path
    """The run's page."""

    @property
    def path(self) -> Path | str:
        """That of the last stage."""
        return next(reversed(self.stages.values())).path


def run(
    recipe: str | Path | Mapping[str, Any] | Recipe,
    site: str | Path | Mapping[str, Any] | None,
    sets: Iterable[str] | Mapping[str, Any],
    until: str,
    reuse: Sequence[str],
) -> RunResult:
    """The stages that `k3 run` would run, one after another in this process."""
    modules: dict[str, str] = {}
    spelt = partial(json.dumps, default=partial(_plain, modules), ensure_ascii=False)
    name = recipe if isinstance(recipe, str | Path) else spelt(recipe)
    if isinstance(sets, Mapping):
        sets = [f"{key}={spelt(value)}" for key, value in sets.items()]
    site_name = spelt(site) if isinstance(site, Mapping) else str(site or "")
    site_name, assignments = split_sets(site_name, [sets] if isinstance(sets, str) else list(sets))
    loaded = load_recipe(name, [*assignments, *[f"modules={spelt(modules)}"] * bool(modules)])
    reload_edited(own_modules(loaded).values())
    with _trust_for_this_run_only():
        plan = planning.plan_lifecycle(loaded, load_site(site_name), until, reuse)
        done = reduce(run_stage, (*plan.given, *plan.wanted), begin(plan, site_name))
        end(done)
    print_closing(done)
    stages = {
        name: StageResult(
            name, o.path if "://" in o.path else Path(o.path), o.metrics, o.cached, o.warnings
        )
        for name, o in done.outcomes.items()
    }
    return RunResult(done.id, stages, report_path(done.id))


def _plain(modules: dict[str, str], value: object) -> object:
    """What JSON has no form for, as a recipe would write it."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return reference_to(value, modules)
    raise UserError(
        f"a recipe holds numbers, text, lists, mappings, paths and functions, not {value!r:.80}"
    )


@contextmanager
def _trust_for_this_run_only() -> Iterator[None]:
    from k3.checkpoint.hub import TRUST

    was_set = TRUST in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(TRUST, None)
