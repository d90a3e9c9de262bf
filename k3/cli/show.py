"""Show a run's stages and results."""

from argparse import ArgumentParser, Namespace

from k3.artifacts.store import Store
from k3.cli.options import add_json, add_run, print_json
from k3.config import load_site
from k3.launch.models import find_run
from k3.launch.report import console, print_run
from k3.lineage.courier import Courier


def configure(parser: ArgumentParser) -> None:
    add_run(parser)
    add_json(parser)


def execute(args: Namespace) -> None:
    site = load_site(args.site)
    store = Store(site.store_url)
    Courier(store.volume, site.mlflow_uri).catch_up()
    run = find_run(store, args.run)
    if args.json:
        fields = run.model_dump(include={"id", "mlflow_run_id", "startup_seconds", "seconds"})
        print_json(fields | {"stages": list(run.outcomes.values())})
    else:
        print_run(console(), store, run)
