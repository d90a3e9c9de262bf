"""What each idea is worth at one size."""

from flytekit import workflow

from k3.tasks.experiments import conclude, conduct, design_comparison


@workflow
def ablate(experiment: str, site: str = "", sets: list[str] = []) -> str:
    """Compare an experiment's arms at equal compute, each at its own best learning rate.

    Args:
        experiment: A built-in experiment's name, a URL, or YAML in braces.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the experiment's keys, such as seeds=5 or recipe.model.width=256.
    """
    return conclude(conduct(design_comparison(experiment, sets, site, ladder=False)))
