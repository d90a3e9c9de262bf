"""Arguments that several commands take, and the output of `--json`."""

import json
import sys
from argparse import ArgumentParser
from typing import TYPE_CHECKING

from pydantic_core import to_json

from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.pipeline.graph import REWARD_MODEL
from k3.pipeline.run import Journal
from k3.records.store import Store

if TYPE_CHECKING:
    from k3.rl.judges import Judge

RUN_HELP = "a run's id here or in MLflow, `latest` or `previous`"


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe's name, file or URL")
    add_sets(parser)


def add_sets(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="sets",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, such as sft.optimizer.lr=3e-4 or site.compute.threads=1; repeatable",
    )


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a stage of the latest run")


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=f"{RUN_HELP} (default: latest)")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document and no more")


def print_json(document: object) -> None:
    text = to_json(document, indent=2, inf_nan_mode="strings").decode()
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    print(text if is_unicode else json.dumps(json.loads(text), indent=2))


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
    alone = site.compute.alone
    return open_judge(recipe.judge, alone, trained)
