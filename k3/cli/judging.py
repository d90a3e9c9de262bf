"""A recipe's judge, for the commands that score episodes."""

from typing import TYPE_CHECKING

from k3.artifacts.store import Store
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.stages.journal import Journal
from k3.stages.ladder import REWARD_MODEL

if TYPE_CHECKING:
    from k3.rl.judges import Judge


def recipe_judge(recipe: Recipe, site: Site) -> "Judge | None":
    """A reward model comes from the latest run of a recipe of this name that trained one."""
    if recipe.judge is None:
        return None
    from k3.rl.judges import open_judge

    trained = None
    if recipe.judge.reward_model:
        store = Store(site.store_url)
        runs = (run for run in Journal(store.volume) if run.recipe.get("name") == recipe.name)
        outcome = next(filter(None, (run.outcomes.get(REWARD_MODEL) for run in runs)), None)
        if outcome is None:
            raise UserError(
                f"no run of {recipe.name} has trained its reward model yet; "
                f"run the recipe with `--until {REWARD_MODEL}`"
            )
        trained = store.fetch(store.get(outcome.address))
    return open_judge(recipe.judge, site.compute, trained)
