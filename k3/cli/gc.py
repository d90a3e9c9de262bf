"""Show what no kept run and no registered version needs, and delete it once confirmed."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial

from rich.filesize import decimal

from k3.artifacts.store import Store
from k3.cli.options import add_json, print_json
from k3.config import load_site
from k3.errors import UserError
from k3.launch.garbage import Item, Survey, remove, survey
from k3.launch.models import find_run
from k3.launch.report import console, table


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--keep", type=int, default=1, metavar="N", help="latest runs of each recipe (default: 1)")
    add("--keep-run", action="append", default=[], metavar="RUN", help="this one too; repeatable")
    add("--yes", action="store_true", help="delete without asking")
    add_json(parser)


def execute(args: Namespace) -> None:
    if args.keep < 0:
        raise UserError(f"--keep must be 0 or more, not {args.keep}")
    site = load_site(args.site)
    store = Store(site.store_url)
    find_run(store)
    named = {find_run(store, name).id for name in args.keep_run}
    look = partial(survey, store, site.mlflow_uri, args.keep, named)
    found, removed = look(), list[Item]()
    if not args.json:
        _show(found)
    confirmed = bool(found.garbage) and (args.yes or (not args.json and _asks()))
    if confirmed:
        # Much may have changed while the question stood.
        removed = remove(store.volume, found if args.yes else look(), set(found.garbage))
    if args.json:
        listed = {"kept": found.kept, "leased": found.leased, "garbage": found.garbage}
        print_json(listed | {"deleted": [item.address for item in removed]})
    elif confirmed:
        print(f"Deleted {len(removed)} of {len(found.garbage)}, which frees {_size(removed)}.")
    elif found.garbage:
        print("Nothing was deleted. To delete without a question, add --yes.")


def _show(found: Survey) -> None:
    out, kept = console(), table("kept for", "why", "needs", right=("needs",))
    for keeper in found.kept:
        kept.add_row(keeper.name, keeper.why, decimal(keeper.bytes))
    for address in found.leased:
        kept.add_row(address, "leased", "")
    out.print(kept)
    if not found.garbage:
        out.print("There is nothing to delete.")
        return
    rows = table("to delete", "size", right=("size",))
    for item in found.garbage:
        rows.add_row(item.address, decimal(item.bytes))
    rows.add_row("total", _size(found.garbage), style="bold")
    out.print(rows)


def _asks() -> bool:
    with suppress(EOFError):
        return sys.stdin.isatty() and input("Delete these? [y/N] ").strip().lower() in ("y", "yes")
    return False


def _size(items: list[Item]) -> str:
    return decimal(sum(item.bytes for item in items))
