"""The commands that run experiments: `sweep`, `ablate` and `scaling`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout

from k3.cli.options import add_json, add_recipe
from k3.config import load_site
from k3.records.storage import Storage


def add_experiment(parser: ArgumentParser) -> None:
    parser.add_argument("experiment", metavar="EXPERIMENT", help="an experiment's name or file")
    parser.add_argument(
        "--set",
        dest="sets",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the experiment, such as seeds=5 or recipe.seed=7; repeatable",
    )
    add_json(parser)


def launch(args: Namespace, workflow: Callable[[], str]) -> None:
    from k3.pipeline.ranks import launched

    site = load_site(args.site)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        conclusions = launched(site.compute, workflow)
    if args.json and conclusions:
        print((Storage(site.store_url).read(conclusions) or b"").decode())


def configure_sweep(parser: ArgumentParser) -> None:
    """Train and measure a recipe at several values and seeds, sharing the stages that agree."""
    add_recipe(parser)
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a key of the recipe and its values; several give every combination",
    )
    parser.add_argument(
        "--until", default="pretrain-4", metavar="STAGE", help="the stage whose model is measured"
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="trials of each")
    parser.add_argument(
        "--seeds-from",
        default="pretrain-1",
        metavar="STAGE",
        help="the first stage that differs from seed to seed",
    )
    add_json(parser)


def execute_sweep(args: Namespace) -> None:
    from k3.workflows.sweep import sweep

    names = ("recipe", "over", "until", "seeds", "seeds_from", "site", "sets")
    launch(args, lambda: sweep(**{name: getattr(args, name) for name in names}))


def configure_ablate(parser: ArgumentParser) -> None:
    """Compare an experiment's arms at equal compute, each at its best learning rate."""
    add_experiment(parser)


def execute_ablate(args: Namespace) -> None:
    from k3.workflows.ablate import ablate

    launch(args, lambda: ablate(experiment=args.experiment, site=args.site, sets=args.sets))


def configure_scaling(parser: ArgumentParser) -> None:
    """Train a ladder of sizes, fit loss against compute, and predict the largest."""
    add_experiment(parser)


def execute_scaling(args: Namespace) -> None:
    from k3.workflows.scaling import scaling

    launch(args, lambda: scaling(experiment=args.experiment, site=args.site, sets=args.sets))
