"""The graph of a trial: a recipe's stages, two controls of them, and the score."""

from k3.config.compute import Precision
from k3.config.experiment import Trial
from k3.config.recipe import Recipe, Specialist
from k3.pipeline.graph import (
    AVERAGE,
    Graph,
    Stage,
    TaskScoreSettings,
    TextScoreSettings,
    average,
    efforts,
    judging,
    latest,
    sft_settings,
    stages,
)
from k3.pipeline.keys import KeyedStage

PRETRAINING = tuple(f"pretrain-{phase}" for phase in (1, 2, 3, 4))
MORE_SFT, SCORE = "more-sft", "score"
_MEASURED = ("base", "pretrain", "sft", "dpo", "specialist", "distill", "quantize", "qat")


def measurable(recipe: Recipe, *, controls: bool = True) -> list[str]:
    """The stages at which a trial can end."""
    names = [name for name, stage in stages(recipe).items() if stage.kind in _MEASURED]
    if controls:
        names += [MORE_SFT] * bool(recipe.sft) + [AVERAGE] * (len(recipe.specialists) > 1)
    return names


def specialist(recipe: Recipe, stage: str) -> Specialist | None:
    return next((own for own in recipe.specialists if own.name == stage), None)


def trial_steps(recipe: Recipe, trial: Trial, precision: Precision) -> dict[str, KeyedStage]:
    """The score and all that it needs, parents first."""
    graph = stages(recipe)
    if trial.more_sft:
        start = {"model": latest(graph, "pretrain", "fine-tune")}
        graph[MORE_SFT] = Stage(MORE_SFT, MORE_SFT, start, sft_settings(recipe, trial.more_sft))
    graph[AVERAGE] = average(graph, aside=True)
    graph[SCORE] = _score(recipe, graph, trial)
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


def varied_stages(recipe: Recipe, first: str | None = None) -> list[str]:
    """Those that a trial's seed reaches, if it starts at `first`."""
    order = [*stages(recipe), MORE_SFT, AVERAGE]
    return order[order.index(first) if first else 0 :]


def _score(recipe: Recipe, graph: Graph, trial: Trial) -> Stage:
    parents, measures, rounded = {"model": trial.until}, trial.measures, trial.rounded
    if trial.until in PRETRAINING:
        context = graph[trial.until].settings.phase.context
        text = TextScoreSettings(measures=measures, rounded=rounded, context=context)
        return Stage(SCORE, "score-text", parents | {"data": "data"}, text)
    tasks, known = recipe.tasks, efforts(recipe)
    effort = known[-1] if known else None
    if own := specialist(recipe, trial.like):
        tasks, effort = tasks.only([own.domain]), own.effort
    elif trial.like == "sft":
        tasks = graph["sft"].settings.tasks or tasks
    settings = TaskScoreSettings(
        measures=measures,
        rounded=rounded,
        tasks=tasks,
        effort=effort,
        efforts=known,
        judge=recipe.judge,
    )
    return Stage(SCORE, "score-tasks", parents | judging(recipe), settings)
