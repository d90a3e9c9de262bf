"""The stages of a recipe: what each one reads, and from whom."""

from collections.abc import Mapping
from dataclasses import dataclass

from k3.config.recipe import DOMAINS, EFFORTS, Domain, Effort, PretrainSettings, Recipe
from k3.stages.names import SPECIALISTS, specialist_name


@dataclass(frozen=True)
class Stage:
    """Runs as `k3.stages.<module>.run(job, **settings)`, which returns the stage's metrics."""

    name: str
    module: str
    parents: Mapping[str, str]
    """The parent stages' names, by role."""
    settings: Mapping[str, object]
    """The stage's slice of the recipe."""
    optional: frozenset[str] = frozenset()
    """Roles that a workflow which starts in the middle may leave out."""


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
    }
    graph = [
        Stage("data", "data", {}, {"config": recipe.data}),
        Stage(
            "tokenizer",
            "tokenizer",
            {"data": "data"},
            {"vocab_size": recipe.model.vocab_size, "chat": recipe.chat, **tasks},
        ),
        Stage("pack", "pack", {"data": "data", "tokenizer": "tokenizer"}, {}),
        *(_pretrain(recipe, phase) for phase in range(4)),
        Stage("sft", "sft", {"model": "pretrain-4"}, {"config": recipe.sft, **tasks}),
        Stage("budgets", "budgets", {"model": "sft"}, {"config": recipe.budgets, **tasks}),
        *(_specialist(recipe, d, e) for d in DOMAINS for e in reversed(EFFORTS)),
        Stage(
            "distill",
            "distill",
            {"model": "sft", **SPECIALISTS},
            {"config": recipe.distill, "qat": recipe.sft.qat, **tasks},
        ),
        Stage("quantize", "quantize", {"model": "distill"}, tasks),
        Stage("draft", "draft", {"model": "quantize"}, {"config": recipe.draft, **tasks}),
        Stage(
            "evaluate",
            "evaluate",
            {"model": "draft", "unpacked": "distill", **earlier, **SPECIALISTS},
            {**evaluation, **tasks},
            optional=frozenset({*earlier, *SPECIALISTS}),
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


def _specialist(recipe: Recipe, domain: Domain, effort: Effort) -> Stage:
    rl = recipe.rl
    own = rl.specialist(domain, effort)
    follows = rl.start_from == "previous" and effort != "max"
    start = specialist_name(domain, EFFORTS[EFFORTS.index(effort) + 1]) if follows else "sft"
    return Stage(
        specialist_name(domain, effort),
        "specialist",
        {"model": start, "budgets": "budgets"},
        {
            "domain": domain,
            "effort": effort,
            "task": recipe.tasks.of(domain),
            "budget": own.budget,
            "steps": own.steps,
            "problems": own.problems or rl.problems,
            "samples": rl.samples,
            "qat": recipe.sft.qat,
            "lora": rl.lora,
            "policy": rl.policy,
            "optimizer": rl.optimizer.model_copy(update={"lr": own.lr or rl.optimizer.lr}),
        },
    )
