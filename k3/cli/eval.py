"""Measure a model on a recipe's held-out problems."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.artifacts.store import Store
from k3.cli.options import add_json, add_model, add_sets, print_json
from k3.config import load_recipe, load_site
from k3.errors import UserError
from k3.launch.models import find_model, model_folder
from k3.launch.report import console, findings_table
from k3.records.manifest import Manifest
from k3.stages.journal import Journal


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--recipe", help="default: the recipe of the model's run")
    add_sets(parser)
    add_json(parser)


def execute(args: Namespace) -> None:
    site = load_site(args.site)
    store = Store(site.store_url)
    model = find_model(store, args.model)
    if args.recipe:
        recipe = load_recipe(args.recipe, args.sets)
    else:
        # Evaluation reads no text, so the run's corpus need not exist any more.
        recipe = load_recipe(
            _recipe_of(store, model, args.model), args.sets, files_must_exist=False
        )
    from k3.eval.model import evaluate_model

    folder = model_folder(store, model)
    findings = evaluate_model(folder, recipe.tasks, recipe.evaluate, site.compute)
    if args.json:
        print_json({"findings": findings})
    else:
        console().print(findings_table(findings))


def _recipe_of(store: Store, model: Manifest | Path, name: str) -> str:
    address = model.address if isinstance(model, Manifest) else None
    for run in Journal(store.volume):
        if run.recipe and any(o.address == address for o in run.outcomes.values()):
            return json.dumps(run.recipe)
    raise UserError(f"no run says which tasks {name} is for; give --recipe")
