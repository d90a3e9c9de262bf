"""What pretraining will spend, counted as the learner counts it, and how to spend a given sum."""

from k3.config.recipe import Recipe
from k3.stages.trial import PRETRAINING


def pretraining_flops(recipe: Recipe, until: str) -> float:
    from k3.model.size import measure  # Workflows compile without torch.

    size, config = measure(recipe.model), recipe.pretrain
    return sum(
        phase.steps
        * (config.batch_tokens // phase.context * phase.context + phase.drill_tokens)
        * size.flops_per_token(phase.context)
        for phase in config.phases[: PRETRAINING.index(until) + 1]
    )


def spending(recipe: Recipe, until: str, flops: float) -> Recipe:
    """With the phases up to `until` stretched alike."""
    factor, last = flops / pretraining_flops(recipe, until), PRETRAINING.index(until)
    phases = tuple(
        p.model_copy(update={"steps": max(1, round(p.steps * factor))}) if i <= last else p
        for i, p in enumerate(recipe.pretrain.phases)
    )
    pretrain = recipe.pretrain.model_copy(update={"phases": phases})
    return recipe.model_copy(update={"pretrain": pretrain})
