"""Open MLflow's interface to the runs, on loopback."""

import socket
from argparse import ArgumentParser, Namespace

from k3.artifacts.store import Store
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_run
from k3.lineage.ui import serve_ui


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")


def execute(args: Namespace) -> None:
    site = load_site(args.site)
    if site.mlflow_uri.startswith(("http://", "https://")):
        print(f"This site's MLflow is at {site.mlflow_uri}")
        return
    find_run(Store(site.store_url))
    try:
        socket.create_server(("127.0.0.1", args.port)).close()
    except (OSError, OverflowError) as error:
        raise UserError(f"--port {args.port} cannot be used: {error}") from error
    print(f"MLflow starts at http://127.0.0.1:{args.port}; Ctrl-C stops it.", flush=True)
    serve_ui(site.mlflow_uri, args.port)
