"""The stages of a recipe: what each one reads, and from whom."""

from collections.abc import Mapping
from dataclasses import dataclass

from k3.config.data import Inputs
from k3.config.recipe import Recipe
from k3.config.supervised import PretrainSettings
from k3.config.tasks import DOMAINS, EFFORTS, Domain, Effort

# The specialists' stage names, which are also their roles as parents.


def specialist_name(domain: Domain, effort: Effort) -> str:
    return f"rl-{domain}-{effort}"


SPECIALISTS = {
    name: name for name in (specialist_name(d, e) for d in DOMAINS for e in reversed(EFFORTS))
}


# One node of a recipe's graph.


@dataclass(frozen=True)
class Stage:
    """Runs as `k3.pipeline.stages.<module>.run(job, **settings)`, which returns its metrics."""

    name: str
    module: str
    parents: Mapping[str, str]
    """The parent stages' names, by role."""
    settings: Mapping[str, object]
    """The stage's slice of the recipe."""
    optional: frozenset[str] = frozenset()
    """Roles that a workflow which starts in the middle may leave out."""


# The stages from budgets to distillation: what each one reads, and from whom.

REWARD_MODEL = "reward-model"


def judging(recipe: Recipe) -> dict[str, str]:
    """The parent that a stage needs in order to open the recipe's judge, if it needs any."""
    return {"judge": REWARD_MODEL} if recipe.judge and recipe.judge.reward_model else {}


def teaching(recipe: Recipe) -> list[Stage]:
    config = recipe.judge.reward_model if recipe.judge else None
    reward_model = Stage(REWARD_MODEL, "reward_model", {"model": "sft"}, {"config": config})
    return [
        *([reward_model] if config else []),
        Stage(
            "budgets",
            "budgets",
            {"model": "sft"},
            {"config": recipe.budgets, "tasks": recipe.tasks},
        ),
        *(_specialist(recipe, d, e) for d in DOMAINS for e in reversed(EFFORTS)),
        Stage(
            "distill",
            "distill",
            {"model": "sft", **SPECIALISTS},
            {"config": recipe.distill, "qat": recipe.sft.qat, "tasks": recipe.tasks},
        ),
    ]


def _specialist(recipe: Recipe, domain: Domain, effort: Effort) -> Stage:
    rl = recipe.rl
    own = rl.specialist(domain, effort)
    follows = rl.start_from == "previous" and effort != "max"
    start = specialist_name(domain, EFFORTS[EFFORTS.index(effort) + 1]) if follows else "sft"
    return Stage(
        specialist_name(domain, effort),
        "specialist",
        {"model": start, "budgets": "budgets", **judging(recipe)},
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
            "rollouts": rl.rollouts,
            "judge": recipe.judge,
            "optimizer": rl.optimizer.model_copy(update={"lr": own.lr or rl.optimizer.lr}),
        },
    )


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
