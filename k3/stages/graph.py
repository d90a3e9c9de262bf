"""The stages of a recipe: what each one reads, and from whom."""

from k3.config.data import Inputs
from k3.config.recipe import Recipe
from k3.config.supervised import PretrainSettings
from k3.config.tasks import DOMAINS, EFFORTS
from k3.stages.ladder import judging, teaching
from k3.stages.names import SPECIALISTS
from k3.stages.stage import Stage


def stages(recipe: Recipe) -> dict[str, Stage]:
    """Every stage, parents first."""
    tasks = {"tasks": recipe.tasks}
    earlier = {"data": "data", "base": "pretrain-4", "sft": "sft"}
    evaluation = {
        "config": recipe.evaluate,
        "context": recipe.pretrain.phases[-1].context,
        "budgets": recipe.budgets,
        "factors": {d: {e: recipe.rl.specialist(d, e).budget for e in EFFORTS} for d in DOMAINS},
        "unroll": recipe.draft.unroll,
        "judge": recipe.judge,
    }
    data = recipe.data
    own = Inputs(paths=(data.tokenizer,) if data.tokenizer else ())
    exams = Inputs(paths=data.evaluation_sets if recipe.sft.files else ())
    graph = [
        Stage("data", "data", {}, {"config": data.corpus}),
        Stage(
            "tokenizer",
            "tokenizer",
            {"data": "data"},
            {"vocab_size": recipe.model.vocab_size, "chat": recipe.chat, "own": own, **tasks},
        ),
        Stage("pack", "pack", {"data": "data", "tokenizer": "tokenizer"}, {"ready": data.tokens}),
        *(_pretrain(recipe, phase) for phase in range(4)),
        Stage(
            "sft",
            "sft",
            {"model": "pretrain-4"},
            {"config": recipe.sft, "held_back": exams, **tasks},
        ),
        *teaching(recipe),
        Stage("quantize", "quantize", {"model": "distill"}, tasks),
        Stage("draft", "draft", {"model": "quantize"}, {"config": recipe.draft, **tasks}),
        Stage(
            "evaluate",
            "evaluate",
            {"model": "draft", "unpacked": "distill", **earlier, **SPECIALISTS, **judging(recipe)},
            {**evaluation, **tasks},
            optional=frozenset({*earlier, *SPECIALISTS, "judge"}),
        ),
        Stage(
            "release",
            "release",
            {"model": "draft", "evaluate": "evaluate"},
            {"config": recipe.release, "name": recipe.name},
        ),
    ]
    return {stage.name: stage for stage in graph}


def _pretrain(recipe: Recipe, phase: int) -> Stage:
    phases = recipe.pretrain.phases
    config = PretrainSettings(**recipe.pretrain.model_dump(exclude={"phases"}))
    own = {"phase": phases[phase], "total_steps": sum(p.steps for p in phases)}
    previous = {"model": f"pretrain-{phase}"} if phase else {}
    return Stage(
        f"pretrain-{phase + 1}",
        "pretrain",
        {"pack": "pack", **previous},
        {"shape": recipe.model, "config": config, **own},
    )
