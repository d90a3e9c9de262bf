"""How loss falls with compute."""

from flytekit import workflow

from k3.tasks.experiments import conclude, conduct, design_comparison


@workflow
def scaling(experiment: str, site: str = "", sets: list[str] = []) -> str:
    """Train each arm at a ladder of sizes, fit a law, and test it on the largest.

    Args:
        experiment: A built-in experiment's name, a URL, or YAML in braces.
        site: A site, given likewise. Empty takes the one that the tasks were registered with.
        sets: Overrides of the experiment's keys, such as seeds=5 or recipe.data.text=books/.
    """
    return conclude(conduct(design_comparison(experiment, sets, site, ladder=True)))
