"""One recipe at several values and seeds."""

from flytekit import workflow

from k3.tasks.experiments import conclude, conduct, design_sweep


@workflow
def sweep(
    recipe: str,
    over: list[str] = [],
    until: str = "pretrain-4",
    seeds: int = 1,
    seeds_from: str = "pretrain-1",
    site: str = "",
    sets: list[str] = [],
) -> str:
    """Train and measure every combination of some values. Trials share the stages that agree.

    Args:
        recipe: A built-in recipe's name, a URL, or YAML in braces: {extends: nano, seed: 1}.
        over: Keys of the recipe with their values, such as sft.optimizer.lr=1e-3,3e-3.
        until: The stage whose model is measured, such as pretrain-4, sft or rl-agent-max.
        seeds: Trials of each combination.
        seeds_from: The first stage that differs from seed to seed.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the recipe's keys in all trials, such as sft.steps=200.
    """
    return conclude(conduct(design_sweep(recipe, over, sets, site, until, seeds, seeds_from)))
