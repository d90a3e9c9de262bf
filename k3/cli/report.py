"""Write a run's report as one HTML file, also for a run that has not finished."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.artifacts.store import Store
from k3.cli.options import add_json, add_run, print_json
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_run
from k3.report.page import render, report_path, save


def configure(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: K3_HOME/reports/RUN.html"
    )
    add_json(parser)


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    run = find_run(store, args.run)
    page, path = render(store, run), (args.out or report_path(run.id)).expanduser().absolute()
    try:
        save(page, path)
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}") from error
    if args.json:
        print_json({"id": run.id, "path": path})
    else:
        print(path)
