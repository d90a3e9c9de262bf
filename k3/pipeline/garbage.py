"""What in the store no kept run and no registered version needs, and its removal."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from k3.errors import UserError
from k3.lineage.outbox import Outbox
from k3.pipeline.run import Journal, RunRecord
from k3.records.manifest import Manifest
from k3.records.storage import Storage
from k3.records.store import MANIFEST, Store, lease

WORK = "work"
QUIET_SECONDS = 24 * 3600
"""An unfinished run that holds no lease may be waiting for a machine, for up to this long."""
_KEY = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True)
class Item:
    address: str
    """An artifact's, or `work/<key>` for a stage's checkpoints."""
    bytes: int


@dataclass(frozen=True)
class Keeper:
    name: str
    why: str
    bytes: int
    """Of all that it needs, which others may need too."""


@dataclass(frozen=True)
class Survey:
    kept: list[Keeper]
    leased: list[str]
    garbage: list[Item]
    runs: list[str]
    """The ids of all that there were."""


class _Leased(Exception):
    pass


def survey(store: Store, mlflow_uri: str, latest: int, named: Collection[str]) -> Survey:
    """Keeps the `latest` runs of each recipe, and those with the ids in `named`."""
    volume = store.volume
    # In this order, whatever is listed was made by a run that is then found in the journal.
    folders = dict(_folders(store))
    runs = list(Journal(volume))
    outbox = Outbox(volume, mlflow_uri)
    registered = outbox.registered()
    _require_known(outbox, (run for run in runs if run.id not in named), folders)
    sizes = {address: volume.size(address) for address in folders}

    roots = {(str(version), "registered"): {version.address} for version in registered}
    for run, why in _kept_runs(volume, runs, folders, latest, named):
        roots[f"run {run.id} of {run.name}", why] = _needs(run, folders)
    kept, needed = [], set[str]()
    for (name, why), addresses in roots.items():
        own = _with_ancestors(addresses, folders)
        kept.append(Keeper(name, why, sum(sizes[address] for address in own)))
        needed |= own
    leased = [a for a in folders if a not in needed and _is_leased(volume, a)]
    garbage = [Item(a, sizes[a]) for a in folders if a not in needed and a not in leased]
    return Survey(kept, leased, garbage, [run.id for run in runs])


def remove(volume: Storage, found: Survey, agreed: Collection[Item]) -> list[Item]:
    """Each under its lease. It stops when a run begins, which may need any of them."""
    removed, listed = [], set(found.runs)
    for item in (item for item in found.garbage if item in agreed):
        unseen = set(Journal(volume).ids()) - listed
        if any(map(Journal(volume).read, unseen)):
            break
        with suppress(_Leased), lease(volume, _key(item.address), _refuse):
            # Without its manifest, a folder that is half deleted counts as unfinished.
            volume.remove(f"{item.address}/{MANIFEST}")
            volume.remove(item.address)
            removed.append(item)
    return removed


def _require_known(outbox: Outbox, runs: Iterable[RunRecord], folders: Collection[str]) -> None:
    """A registry that never saw a run cannot say which of its models were registered."""
    holding = {
        run.mlflow_run_id: run.id
        for run in runs
        if run.mlflow_run_id and any(o.address in folders for o in run.outcomes.values())
    }
    if unknown := sorted(holding[run_id] for run_id in outbox.unknown(holding)):
        raise UserError(
            f"MLflow does not know {len(unknown)} of the store's runs, such as {unknown[-1]}, so "
            "nothing was deleted. Restore its database, or keep each such run with --keep-run, "
            "or delete its folder in the store's runs/ to let its artifacts go"
        )


def _folders(store: Store) -> Iterator[tuple[str, Manifest | None]]:
    """Only k3's own: those with their manifest, and unfinished ones whose key was once leased."""
    volume = store.volume
    leases = set(volume.names("leases"))
    for stage in volume.names(""):
        for key in filter(_KEY.fullmatch, volume.names(stage) if stage != "leases" else ()):
            address = f"{stage}/{key}"
            manifest = store.find(address)
            if manifest.address == address if manifest else key in leases:
                yield address, manifest


def _kept_runs(
    volume: Storage,
    runs: Iterable[RunRecord],
    folders: dict[str, Manifest | None],
    latest: int,
    named: Collection[str],
) -> Iterator[tuple[RunRecord, str]]:
    seen = Counter[str]()
    for run in runs:
        seen[run.name] += 1
        made = (folders.get(o.address) for o in run.outcomes.values() if not o.cached)
        heard = max([run.launched, *(m.created.timestamp() for m in made if m)])
        if run.id in named:
            yield run, "named"
        elif seen[run.name] <= latest:
            yield run, "latest"
        elif any(_is_leased(volume, address) for address in run.begun.values()):
            yield run, "at work"
        elif run.seconds is None and time.time() - heard < QUIET_SECONDS:
            yield run, "may be at work"


def _needs(run: RunRecord, folders: dict[str, Manifest | None]) -> set[str]:
    addresses = {*run.chosen.values(), *(outcome.address for outcome in run.outcomes.values())}
    for address in run.begun.values():
        addresses |= {address, f"{WORK}/{_key(address)}"}
    # A stage that it has not reached has no key yet, so all that it could find is kept.
    ahead = {identity for name, identity in run.wanted.items() if name not in run.outcomes}
    return addresses | {address for address, m in folders.items() if m and m.identity in ahead}


def _with_ancestors(addresses: Iterable[str], folders: dict[str, Manifest | None]) -> set[str]:
    found, pending = set[str](), list(addresses)
    while pending:
        if (address := pending.pop()) in folders and address not in found:
            found.add(address)
            pending += manifest.parents.values() if (manifest := folders[address]) else ()
    return found


def _is_leased(volume: Storage, address: str) -> bool:
    with suppress(_Leased), lease(volume, _key(address), _refuse):
        return False
    return True


def _refuse() -> NoReturn:
    raise _Leased


def _key(address: str) -> str:
    return address.partition("/")[2]
