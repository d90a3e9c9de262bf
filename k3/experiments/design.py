"""Checks a request whole, and lays out its points, before any work starts."""

import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from k3.config import load_recipe, load_site
from k3.config.document import Origin, parse
from k3.config.experiment import Document, Measures, Rung
from k3.config.validate import suggest
from k3.errors import UserError
from k3.experiments.budget import pretraining_flops, spending
from k3.experiments.study import Kind, Point, Study
from k3.experiments.trials import lr_key
from k3.stages.graph import stages
from k3.stages.trial import MEASURABLE, MORE_SFT, PRETRAINING, SPECIALITY, varied_stages

MOST_TRIALS = 1000
FEWEST_RUNGS = 4
"""Three for the law's three parameters, and one to predict."""


def sweep(
    recipe: str,
    over: Sequence[str],
    sets: Sequence[str],
    site: str,
    *,
    until: str,
    seeds: int,
    seeds_from: str,
) -> Study:
    """Every combination of the values, each as it is: nothing is tuned or made equal."""
    base, axes = load_recipe(recipe, sets), [_axis(text) for text in over]
    if not 1 <= seeds * math.prod(map(len, axes)) <= MOST_TRIALS:
        raise UserError(f"--over and --seeds must make from 1 to {MOST_TRIALS} trials")
    keys = [axis[0].partition("=")[0] for axis in axes]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise UserError(f"--over names `{twice}` twice; give all of its values at once")
    points = [
        Point(
            arm=" ".join(own) or base.name, recipe=load_recipe(recipe, [*sets, *own]), until=until
        )
        for own in product(*axes)
    ]
    if cause := _unknown(until, [name for name in MEASURABLE if name in stages(base)]):
        raise UserError(f"--until {cause}")
    if cause := _unseeded(points, seeds_from):
        raise UserError(f"--seeds-from {cause}")
    return _study("sweep", base.name, site, points, seeds, seeds_from, Measures())


def _axis(text: str) -> list[str]:
    """`key=a,b` as `key=a` and `key=b`. A comma within brackets or quotes parts nothing."""
    key, _, values = text.partition("=")
    origin = Origin(f"--over {text}", Path(), layer=1)
    listed = parse(f"[{values}]", origin).plain()
    if not key.strip() or not isinstance(listed, list) or not listed:
        raise origin.error("expected KEY=VALUE,VALUE, such as sft.optimizer.lr=1e-3,3e-3")
    spelt = (json.dumps(value, ensure_ascii=False) for value in listed)
    return [f"{key.strip()}={value}" for value in dict.fromkeys(spelt)]


def comparison(kind: Kind, name_or_path: str, sets: Sequence[str], site: str) -> Study:
    """Of an experiment's arms, at equal compute: at one size, or for `scaling` at each rung."""
    document = Document(name_or_path, sets)
    experiment, points = document.experiment, list[Point]()
    _check_stages(kind, document)
    rungs: dict[int | None, Rung] = dict(enumerate(experiment.rungs)) or {None: Rung()}
    spent = []
    for number, rung in rungs.items():
        flops = rung.flops or experiment.flops
        for name, arm in experiment.arms.items():
            recipe, until = document.recipe(name, number), arm.until or experiment.until
            if until in PRETRAINING:
                flops = flops or pretraining_flops(recipe, until)
                recipe = spending(recipe, until, flops)
            rates = next(lr for lr in (arm.lr, rung.lr, experiment.lr) if lr is not None)
            rates = tuple(sorted(set(rates))) if lr_key(until) else ()
            points.append(
                Point(
                    arm=name, rung=number, recipe=recipe, until=until, lr=rates, rounded=arm.rounded
                )
            )
        spent.append(flops or 0)
    if spent != sorted(set(spent)):
        raise document.at("rungs").origin.error("each rung must spend more FLOPs than the last")
    if sum(len(p.lr) + experiment.seeds for p in points) > MOST_TRIALS:
        raise document.at("seeds").origin.error(f"this makes more than {MOST_TRIALS} trials")
    if cause := _unseeded(points, experiment.seeds_from):
        raise document.at("seeds_from").origin.error(f"`seeds_from` {cause}")
    e = experiment
    return _study(kind, e.name, site, points, e.seeds, e.seeds_from, e.measures)


def _check_stages(kind: Kind, document: Document) -> None:
    experiment = document.experiment
    if kind == "scaling" and len(experiment.rungs) < FEWEST_RUNGS:
        cause = f"scaling needs at least {FEWEST_RUNGS} `rungs`: three to fit and one to predict"
        raise document.at("rungs").origin.error(cause)
    if kind == "ablate" and experiment.rungs:
        raise document.at("rungs").origin.error("an experiment with `rungs` is for `k3 scaling`")
    first = ""
    for name, arm in experiment.arms.items():
        until = arm.until or experiment.until
        origin = (document.at("arms", name, "until") if arm.until else document.at("until")).origin
        first = first or until
        if unknown := _unknown(until, PRETRAINING if kind == "scaling" else MEASURABLE):
            raise origin.error(f"`until` {unknown}")
        if (until in PRETRAINING) != (first in PRETRAINING):
            raise origin.error(f"{until} and {first} are not measured alike")
        if until == MORE_SFT and not (first in SPECIALITY and first.endswith("-max")):
            raise origin.error(
                f"{MORE_SFT} spends what the first arm spends, so that must be a `max` specialist"
            )
    if experiment.flops and first not in PRETRAINING:
        raise document.at("flops").origin.error(f"`flops` is for pretraining, not for {first}")


def _unknown(stage: str, known: Sequence[str]) -> str | None:
    return None if stage in known else f"cannot be `{stage}`; {suggest(stage, known)}"


def _unseeded(points: Sequence[Point], seeds_from: str) -> str | None:
    """Seeds that start after the first arm's stage would give the same model again and again."""
    order = varied_stages(points[0].recipe)
    return _unknown(seeds_from, order[: order.index(points[0].until) + 1])


def _study(
    kind: Kind,
    name: str,
    site: str,
    points: Sequence[Point],
    seeds: int,
    seeds_from: str,
    measures: Measures,
) -> Study:
    return Study(
        id=datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f"),
        kind=kind,
        name=name,
        site=load_site(site),
        site_name=site,
        points=tuple(points),
        seeds=seeds,
        seeds_from=seeds_from,
        measures=measures,
    )
