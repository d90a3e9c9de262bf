"""Arguments that several commands take, and the output of `--json`."""

import json
import sys
from argparse import ArgumentParser

from pydantic_core import to_json

RUN_HELP = "a run's id here or in MLflow, `latest` or `previous`"


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe's name or file")
    add_sets(parser)


def add_sets(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        dest="sets",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the recipe, such as sft.optimizer.lr=3e-4; repeatable",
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
