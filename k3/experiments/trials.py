"""From an attempt to a run, and from the run to a result."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from k3.artifacts.digest import digest
from k3.config.experiment import Trial
from k3.config.plug_ins import require_plug_ins
from k3.config.recipe import Recipe
from k3.config.supervised import SFTConfig
from k3.errors import Diverged, UserError
from k3.experiments.search import next_attempts
from k3.experiments.study import Attempt, Result, Study
from k3.launch.begin import begin, end
from k3.launch.planning import cached, check_tasks
from k3.records.manifest import Identity, Manifest
from k3.records.outcome import Outcome
from k3.stages.progress import Progress
from k3.stages.run import Plan, Run
from k3.stages.runner import run_stage
from k3.stages.trial import MORE_SFT, PRETRAINING, SCORE, SPECIALITY, trial_steps, varied_stages


def lr_key(until: str) -> str | None:
    """The recipe's key that tuning sets. `more-sft` sets it in a copy of the `sft` section."""
    if until in SPECIALITY:
        return "rl.{}.{}.lr".format(*SPECIALITY[until])
    sections = dict.fromkeys(PRETRAINING, "pretrain") | {MORE_SFT: "sft"}
    section = (sections | {"sft": "sft", "distill": "distill"}).get(until)
    return section and f"{section}.optimizer.lr"


def checked(study: Study) -> Study:
    """So that a mistake in the last arm does not show only after the others have trained."""
    for recipe in (point.recipe for point in study.points):
        require_plug_ins(recipe)
        check_tasks(recipe, study.site, vision=recipe.model.vision is not None)
    if other := study.measures.other_text:
        from k3.data.read.documents import read_documents  # Its readers take long to import.

        if not read_documents(other):
            raise UserError(f"measures.other_text: {other} holds no text")
    return study


def next_wave(study: Study) -> tuple[Study, list[tuple[Attempt, Plan]]]:
    """The study with all that the store already answers, and the trials that must run now."""
    known: dict[str, Identity] = {}
    while attempts := next_attempts(study):
        wave, found = [], []
        for attempt in attempts:
            plan = plan_trial(study, attempt, known)
            if SCORE in (stored := cached(plan)):
                found.append(_result(attempt, plan, stored))
            else:
                wave.append((attempt, plan))
        if not found:
            return study, wave
        study = study.after(found)
    return study, []


def plan_trial(study: Study, attempt: Attempt, known: dict[str, Identity]) -> Plan:
    """`known` spares hashing the corpus and the source again for every trial."""
    point, site = study.points[attempt.point], study.site
    recipe, tuned = point.recipe, _at_rate(point.recipe, point.until, attempt.lr)
    more_sft = _more_sft(study, tuned, attempt.steps) if attempt.steps else None
    trial = Trial(
        until=point.until,
        seed=attempt.seed,
        seeds_from=study.seeds_from,
        measures=study.measures,
        like=study.points[0].until,
        rounded=point.rounded,
        more_sft=more_sft,
    )
    recipe, wanted = recipe if more_sft else tuned, {}
    for name, step in trial_steps(recipe, trial, site.compute.precision).items():
        key = digest([name, step.config, step.seed, step.layers])
        wanted[name] = known[key] = known.get(key) or step.identity()
    return Plan(recipe=recipe, site=site, wanted=wanted, trial=trial)


def _at_rate(recipe: Recipe, until: str, lr: float | None) -> Recipe:
    if lr is None or not (key := lr_key(until)):
        return recipe
    *path, last = key.split(".")
    document: Any = recipe.model_dump()
    reduce(getitem, path, document)[last] = lr
    return Recipe.model_validate(document)


def _more_sft(study: Study, recipe: Recipe, steps: int) -> SFTConfig:
    """SFT's own batch size and schedule, on the first arm's domain alone."""
    domain, _ = SPECIALITY[study.points[0].until]
    conversations = {domain: sum(recipe.sft.conversations.values())}
    own = {"steps": steps, "conversations": conversations, "files": (), "validate_every": steps}
    return recipe.sft.model_copy(update=own)


def open_trial(study: Study, attempt: Attempt, plan: Plan) -> Run:
    point = study.points[attempt.point]
    labels = {"arm": point.arm, "rung": point.rung, "lr": attempt.lr, "seed": attempt.seed}
    labels = {name: value for name, value in labels.items() if value is not None}
    Progress("trial").say(", ".join(f"{name} {value}" for name, value in labels.items()))
    run = begin(plan, study.site_name)
    log = run.log()
    log.tag(study=study.id, **labels)
    log.flush()
    return run


def advance(run: Run, stage: str) -> Run:
    """A rate at which training diverges is a finding, so it ends its trial and not the study."""
    try:
        return run_stage(run, stage)
    except Diverged as error:
        Progress(stage).say(str(error).partition(";")[0])
        wanted = {name: run.plan.wanted[name] for name in run.outcomes}
        return run.model_copy(update={"plan": run.plan.model_copy(update={"wanted": wanted})})


def close_trial(attempt: Attempt, run: Run) -> Result:
    end(run)
    return _result(attempt, run.plan, run.outcomes)


def _result(attempt: Attempt, plan: Plan, made: Mapping[str, Manifest | Outcome]) -> Result:
    assert plan.recipe and plan.trial
    if SCORE not in made:
        return Result(attempt=attempt)
    varied = varied_stages(plan.recipe, plan.trial.seeds_from)
    return Result(
        attempt=attempt,
        model=made[plan.trial.until].address,
        flops=sum(made[name].metrics.get("flops", 0) for name in varied if name in made),
        metrics=made[SCORE].metrics,
    )
