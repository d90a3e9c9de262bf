"""Serve a model through OpenAI's API, with a chat page."""

import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from ipaddress import ip_address
from pathlib import Path

from k3.artifacts.store import Store
from k3.cli.options import add_model
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_model, model_folder


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $K3_API_KEY, or none)")
    add("--name", help="the model's name in the API (default: the last part of MODEL)")
    add("--replicas", type=int, default=1, metavar="N", help="engines; several are Ray actors")
    add("--no-draft", dest="draft", action="store_false", help="turn speculative decoding off")
    add(
        "--fetch-images-from",
        dest="picture_hosts",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="fetch pictures' URLs on this host; repeatable (default: none is fetched)",
    )


def execute(args: Namespace) -> None:
    if args.replicas < 1:
        raise UserError(f"--replicas must be 1 or more, not {args.replicas}")
    key = os.environ.get("K3_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise UserError("the API key is empty; give one, or leave out --api-key and K3_API_KEY")
    for host in args.picture_hosts:
        if "/" in host:
            raise UserError(f"--fetch-images-from takes a host such as example.org, not {host}")
    site = load_site(args.site)
    store = Store(site.store_url)
    model = find_model(store, args.model)
    name = args.name or (model.name if isinstance(model, Path) else model.stage)
    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        local = ip_address(address).is_loopback
        if not local and not key:
            print(f"k3: without an API key, all who reach {address} can use this", file=sys.stderr)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        folder = model_folder(store, model)
        from k3.serve.api import Access
        from k3.serve.server import serve

        serve(
            folder,
            site.compute,
            Access(name, key and key.strip(), local, [host.lower() for host in args.picture_hosts]),
            listener,
            replicas=args.replicas,
            draft=args.draft,
            ready=lambda: print(
                f"Serving `{name}` at {url}/v1, and a chat page at {url}", flush=True
            ),
        )


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(f"--host {host} --port {port} cannot be used: {error}") from None
