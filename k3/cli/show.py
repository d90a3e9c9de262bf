"""Show a run's stages and results."""

from argparse import ArgumentParser, Namespace

from k3.artifacts.store import Store
from k3.cli.options import add_json, print_json
from k3.config import load_site
from k3.launch.models import find_run
from k3.launch.report import console, print_run


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id (default: the latest)")
    add_json(parser)


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    run = find_run(store, args.run)
    if args.json:
        stages = list(run.outcomes.values())
        print_json({"id": run.id, "mlflow_run_id": run.mlflow_run_id, "stages": stages})
    else:
        print_run(console(), store, run)
