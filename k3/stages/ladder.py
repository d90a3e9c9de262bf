"""The stages from budgets to distillation: what each one reads, and from whom."""

from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, EFFORTS, Domain, Effort
from k3.stages.names import SPECIALISTS, specialist_name
from k3.stages.stage import Stage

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
