"""The commands about past runs: `show`, `report`, `lineage`, `diff`, `gc` and `ui`."""

import socket
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import JsonValue
from rich.filesize import decimal
from rich.table import Table

from k3.cli.options import RUN_HELP, add_json, add_run, print_json
from k3.config import load_site
from k3.config.site import Site
from k3.errors import UserError
from k3.lineage.local import serve_ui
from k3.lineage.outbox import Outbox
from k3.lineage.sources import DataSource, read_sources
from k3.pipeline.garbage import Item, Survey, remove, survey
from k3.pipeline.models import find_artifact, find_run
from k3.pipeline.progress import clock
from k3.pipeline.report.difference import Change, Difference, ResultChange
from k3.pipeline.report.page import render, report_path, save
from k3.pipeline.report.terminal import console, harmless, print_run, table
from k3.records.manifest import Manifest
from k3.records.results import Finding
from k3.records.store import MANIFEST, Store, parse_manifest


def configure_show(parser: ArgumentParser) -> None:
    """Show a run's stages and results."""
    add_run(parser)
    add_json(parser)


def execute_show(args: Namespace) -> None:
    site = load_site(args.site)
    store = Store(site.store_url)
    Outbox(store.volume, site.mlflow_uri).catch_up()
    run = find_run(store, args.run)
    if args.json:
        fields = run.model_dump(include={"id", "mlflow_run_id", "startup_seconds", "seconds"})
        print_json(fields | {"stages": list(run.outcomes.values())})
    else:
        print_run(console(), store, run)


def configure_report(parser: ArgumentParser) -> None:
    """Write a run's report as one HTML file, also for a run that has not finished."""
    add_run(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: K3_HOME/reports/RUN.html"
    )
    add_json(parser)


def execute_report(args: Namespace) -> None:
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


REGISTERED = "models:/"


def configure_lineage(parser: ArgumentParser) -> None:
    """Draw what a model descends from, back to the digests of the source files."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder, a stage of the latest run, models:/NAME@ALIAS or models:/NAME/VERSION",
    )
    add_json(parser)


def execute_lineage(args: Namespace) -> None:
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
        if isinstance(drawn, DataSource):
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
        versions = Outbox(store.volume, site.mlflow_uri).registered()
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


def _described(source: DataSource) -> dict[str, object]:
    files = [file._asdict() for file in source.files]
    return {"path": source.path, "digest": source.digest, "files": files}


def _tree(
    ancestry: Sequence[Manifest], sources: Mapping[str, Sequence[DataSource]]
) -> Iterator[tuple[str, Manifest | DataSource]]:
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

    def branches(manifest: Manifest) -> Iterator[Manifest | DataSource]:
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


SHOWN_ROWS = 40
HEADLINES = ("validation_loss", "success", "loss", "train_tokens", "kept")
"""Of a stage's metrics, the first of these that changed is shown."""


def configure_diff(parser: ArgumentParser) -> None:
    """Show what differs between two runs: recipe, code, data, artifacts and results."""
    parser.add_argument("a", metavar="A", help=RUN_HELP)
    parser.add_argument("b", nargs="?", metavar="B", help="likewise (default: latest)")
    add_json(parser)


def execute_diff(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    difference = Difference.of(store, find_run(store, args.a), find_run(store, args.b))
    if args.json:
        print_json(difference)
        return
    out, tables = console(), [rows for rows in _tables(difference) if rows.row_count]
    out.print(f"A is run {difference.a}, and B is run {difference.b}", style="bold")
    for rows in tables:
        out.print(rows)
    if not tables:
        out.print("Nothing differs.")


def _tables(difference: Difference) -> Iterator[Table]:
    yield _changes("recipe", difference.recipe)
    yield _changes("compute", difference.compute)
    yield _changes("environment", difference.environment)
    yield _changes("source file", difference.files, most=16)
    stages = table("stage", "differs in", "metric", "A", "B", right=("A", "B"))
    for stage in difference.stages:
        changed = {change.name: change for change in stage.metrics}
        shown = next((changed[name] for name in HEADLINES if name in changed), None)
        cells = (shown.name, _cell(shown.a), _cell(shown.b)) if shown else ()
        stages.add_row(stage.name, ", ".join(stage.causes), *cells)
    yield stages
    results = table("stage", "result, with its 95% interval", "A", "B", "B − A", right=("B − A",))
    for change in difference.results:
        either = change.a or change.b
        assert either
        name = harmless(either.measure)
        results.add_row(either.stage, name, _score(change.a), _score(change.b), _gain(change))
    yield results
    yield _changes("gate passed", difference.gates)


def _changes(title: str, changes: Sequence[Change], most: int | None = None) -> Table:
    rows = table(title, "A", "B")
    for change in changes[:SHOWN_ROWS]:
        rows.add_row(harmless(change.name), _cell(change.a)[:most], _cell(change.b)[:most])
    if len(changes) > SHOWN_ROWS:
        rows.add_row(f"and {len(changes) - SHOWN_ROWS:,} more, which --json lists", style="dim")
    return rows


def _cell(value: JsonValue) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "–" if value is None else harmless(str(value))


def _score(finding: Finding | None) -> str:
    if finding is None:
        return "–"
    _, _, value, interval, *_ = finding.cells()
    return f"{value} ({interval})" if interval else value


def _gain(change: ResultChange) -> str:
    if not (change.a and change.b):
        return ""
    gain = change.b.value - change.a.value
    return f"{gain:+.1%}" if change.a.percent else f"{gain:+.4g}"


def configure_gc(parser: ArgumentParser) -> None:
    """Show what no kept run and no registered version needs, and delete it once confirmed."""
    add = parser.add_argument
    add("--keep", type=int, default=1, metavar="N", help="latest runs of each recipe (default: 1)")
    add("--keep-run", action="append", default=[], metavar="RUN", help="this one too; repeatable")
    add("--yes", action="store_true", help="delete without asking")
    add_json(parser)


def execute_gc(args: Namespace) -> None:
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


def configure_ui(parser: ArgumentParser) -> None:
    """Open MLflow's interface to the runs, on loopback."""
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")


def execute_ui(args: Namespace) -> None:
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
