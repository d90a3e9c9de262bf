"""Show the artifacts that a model descends from."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.artifacts.store import MANIFEST, Store, parse_manifest
from k3.cli.options import add_json, add_model, print_json
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_artifact
from k3.launch.report import console, table
from k3.stages.progress import clock


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    add_json(parser)


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    found = find_artifact(store, args.model)
    if isinstance(found, Path):
        if not (found / MANIFEST).is_file():
            raise UserError(f"{found} has no lineage: it is not an artifact, with a {MANIFEST}")
        found = parse_manifest((found / MANIFEST).read_bytes(), str(found))
    ancestry = store.ancestry([found])
    if args.json:
        stages = [
            {"name": m.stage, "path": store.volume.url(m.address), **m.model_dump()}
            for m in ancestry
        ]
        print_json({"stages": stages})
        return
    rows = table("stage", "key", "made", "time", "from", right=("time",))
    for manifest in ancestry:
        parents = (
            address.partition("/")[0] + ("" if store.find(address) else " (deleted)")
            for address in dict.fromkeys(manifest.parents.values())
        )
        made = f"{manifest.created.astimezone():%Y-%m-%d %H:%M}"
        rows.add_row(
            manifest.stage, manifest.key, made, clock(manifest.seconds), ", ".join(parents)
        )
    console().print(rows)
