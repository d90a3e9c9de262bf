"""What `sweep`, `ablate` and `scaling` have in common."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout

from k3.artifacts.volume import Volume
from k3.cli.options import add_json
from k3.config import load_site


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
    from k3.stages.ranks import launched

    site = load_site(args.site)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        conclusions = launched(site.compute, workflow)
    if args.json and conclusions:
        print((Volume(site.store_url).read(conclusions) or b"").decode())
