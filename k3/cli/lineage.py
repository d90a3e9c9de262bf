"""Draw what a model descends from, back to the digests of the source files."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from k3.artifacts.store import MANIFEST, Store, parse_manifest
from k3.cli.options import add_json, print_json
from k3.config import load_site
from k3.config.site import Site
from k3.errors import UserError
from k3.launch.models import find_artifact
from k3.launch.report import console, harmless, table
from k3.lineage.courier import Courier
from k3.lineage.sources import Source, read_sources
from k3.records.manifest import Manifest
from k3.stages.progress import clock

REGISTERED = "models:/"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder, a stage of the latest run, models:/NAME@ALIAS or models:/NAME/VERSION",
    )
    add_json(parser)


def execute(args: Namespace) -> None:
    site = load_site(args.site)
    store = Store(site.store_url)
    ancestry = store.ancestry([_find(store, site, args.model)])
    sources = {m.address: read_sources(store.volume, m.identity) for m in ancestry}
    if args.json:
        stages = [
            {"name": m.stage, "path": store.volume.url(m.address), **m.model_dump()}
            | {"sources": [_described(source) for source in sources[m.address]]}
            for m in ancestry
        ]
        print_json({"stages": stages})
        return
    rows = table("stage", "key or digest", "made", "time", "from", right=("time",))
    for branch, drawn in _tree(ancestry, sources):
        if isinstance(drawn, Source):
            about = f"{len(drawn.files):,} file{'s' * (len(drawn.files) != 1)}"
            name = branch + harmless(drawn.name)
            rows.add_row(name, drawn.digest[:16], about, "", harmless(drawn.path), style="cyan")
            continue
        parents = [
            address.partition("/")[0] + ("" if store.find(address) else " (deleted)")
            for address in dict.fromkeys(drawn.parents.values())
        ]
        if len(teachers := [p for p in parents if p.startswith("rl-") and " " not in p]) > 3:
            parents = [*(p for p in parents if p not in teachers), f"{len(teachers)} specialists"]
        made = f"{drawn.created.astimezone():%Y-%m-%d %H:%M}"
        rows.add_row(
            branch + drawn.stage, drawn.key, made, clock(drawn.seconds), ", ".join(parents)
        )
    console().print(rows)


def _find(store: Store, site: Site, name: str) -> Manifest:
    if name.startswith(REGISTERED):
        versions = Courier(store.volume, site.mlflow_uri).registered()
        known = {REGISTERED + uri: version for version in versions for uri in version.uris}
        if name not in known:
            some = ", ".join(list(known)[:6]) or "nothing"
            raise UserError(f"`{name}` is not in MLflow's registry, which holds {some}")
        return store.get(known[name].address)
    found = find_artifact(store, name)
    if isinstance(found, Path):
        if not (found / MANIFEST).is_file():
            raise UserError(f"{found} has no lineage: it is not an artifact, with a {MANIFEST}")
        return parse_manifest((found / MANIFEST).read_bytes(), str(found))
    return found


def _described(source: Source) -> dict[str, object]:
    files = [file._asdict() for file in source.files]
    return {"path": source.path, "digest": source.digest, "files": files}


def _tree(
    ancestry: Sequence[Manifest], sources: Mapping[str, Sequence[Source]]
) -> Iterator[tuple[str, Manifest | Source]]:
    """The line of the weights is the trunk. All else hangs under the oldest stage that read it."""
    by_stage = {manifest.stage: manifest for manifest in ancestry}

    def parents(manifest: Manifest) -> list[Manifest]:
        roles = sorted(manifest.parents, key=lambda role: role != "model")
        names = (manifest.parents[role].partition("/")[0] for role in roles)
        return [by_stage[name] for name in dict.fromkeys(names) if name in by_stage]

    trunk = [ancestry[-1]]
    while (earlier := parents(trunk[-1])) and earlier[0] not in trunk:
        trunk.append(earlier[0])
    seen = {manifest.address for manifest in trunk}

    def branches(manifest: Manifest) -> Iterator[Manifest | Source]:
        for parent in parents(manifest):
            if parent.address not in seen:
                seen.add(parent.address)
                yield parent
                yield from branches(parent)
        for source in sources[manifest.address]:
            if source.digest not in seen:
                seen.add(source.digest)
                yield source

    hanging = {manifest.address: list(branches(manifest)) for manifest in reversed(trunk)}
    for manifest in trunk:
        yield "● ", manifest
        own = hanging[manifest.address]
        for place, drawn in enumerate(own, 1):
            yield "└─ " if manifest is trunk[-1] and place == len(own) else "├─ ", drawn
