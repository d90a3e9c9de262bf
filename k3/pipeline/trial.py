"""The graph of a trial: a recipe's stages, two rivals of them, and the score."""

from k3.config.compute import Precision
from k3.config.experiment import Trial
from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, EFFORTS, Domain, Effort
from k3.pipeline.graph import SPECIALISTS, Stage, judging, specialist_name, stages
from k3.pipeline.keys import KeyedStage

PRETRAINING = tuple(f"pretrain-{phase}" for phase in (1, 2, 3, 4))
MORE_SFT, AVERAGE, SCORE = "more-sft", "average", "score"
MEASURABLE = (*PRETRAINING, "sft", *SPECIALISTS, MORE_SFT, "distill", AVERAGE, "quantize")
SPECIALITY: dict[str, tuple[Domain, Effort]] = {
    specialist_name(domain, effort): (domain, effort) for domain in DOMAINS for effort in EFFORTS
}


def trial_steps(recipe: Recipe, trial: Trial, precision: Precision) -> dict[str, KeyedStage]:
    """The score and all that it needs, parents first."""
    graph = stages(recipe)
    sft = graph["sft"].settings
    graph[MORE_SFT] = Stage(MORE_SFT, "sft", {"model": "sft"}, {**sft, "config": trial.more_sft})
    graph[AVERAGE] = Stage(AVERAGE, "average", SPECIALISTS, {})
    graph[SCORE] = _score(recipe, trial)
    needed = {SCORE}
    for name, stage in reversed(graph.items()):
        needed |= set(stage.parents.values()) if name in needed else set()
    varied = varied_stages(recipe, trial.seeds_from)
    reseeded = recipe.model_copy(update={"seed": recipe.seed + trial.seed})
    return {
        name: KeyedStage.of(stage, reseeded if name in varied else recipe, precision)
        for name, stage in graph.items()
        if name in needed
    }


def varied_stages(recipe: Recipe, first: str = "data") -> list[str]:
    """Those that a trial's seed reaches, if it starts at `first`."""
    order = [*stages(recipe), MORE_SFT, AVERAGE]
    return order[order.index(first) :]


def _score(recipe: Recipe, trial: Trial) -> Stage:
    parents = {"model": trial.until}
    settings: dict[str, object] = {"measures": trial.measures, "rounded": trial.rounded}
    if trial.until in PRETRAINING:
        context = recipe.pretrain.phases[PRETRAINING.index(trial.until)].context
        return Stage(
            SCORE, "score_text", parents | {"data": "data"}, settings | {"context": context}
        )
    domains, effort = list(DOMAINS), "max"
    if trial.like in SPECIALITY:
        domain, effort = SPECIALITY[trial.like]
        domains = [domain]
    elif trial.like == "sft":
        domains = [domain for domain in DOMAINS if recipe.sft.conversations.get(domain)] or domains
    tasks = {domain: recipe.tasks.of(domain) for domain in domains}
    settings |= {"tasks": tasks, "effort": effort, "judge": recipe.judge}
    return Stage(SCORE, "score_tasks", parents | judging(recipe), settings)
