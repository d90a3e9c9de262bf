"""The artifact store, which is the only cache: finished artifacts, unfinished work, and leases."""

import hashlib
import itertools
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from k3.errors import UserError
from k3.records.manifest import Identity, Manifest, Record
from k3.records.storage import (
    PARTIAL,
    TRANSFERS,
    Corrupt,
    Saved,
    Storage,
    StoreFault,
    digest,
    file_digests,
    files_in,
)

# Finished artifacts, each at its address `<stage>/<key>`.

MANIFEST = "manifest.json"


def key_of(identity: Identity, parents: dict[str, Manifest]) -> str:
    """Parents count by content, so an edit that changes no output reruns nothing downstream."""
    contents = {role: parent.files for role, parent in parents.items()}
    return digest([identity.settings, identity.source, contents])[:16]


def contents(folder: Path, known: Mapping[str, str] = {}) -> dict[str, str]:
    """Each file's digest, with those that are `known`, be they in the folder or not."""
    others = ((n, path) for n, path in files_in(folder) if n != MANIFEST and n not in known)
    return dict(sorted((file_digests(others) | dict(known)).items()))


def parse_manifest(raw: bytes, folder: str) -> Manifest:
    try:
        return Manifest.model_validate_json(raw)
    except ValidationError as error:
        newer = error.errors()[0]["loc"] == ("version",)
        cause = "has a format version that this k3 does not read" if newer else "is damaged"
        raise UserError(
            f"{folder}/{MANIFEST} {cause}; delete its folder to run the stage again"
        ) from error


class Store:
    def __init__(self, url: str) -> None:
        self.volume = Storage(url)

    def find(self, address: str) -> Manifest | None:
        raw = self.volume.read(f"{address}/{MANIFEST}")
        return None if raw is None else parse_manifest(raw, self.volume.url(address))

    def find_whole(self, address: str) -> Manifest | None:
        """None also for an artifact that has lost a file."""
        manifest = self.find(address)
        return manifest if manifest and not self.missing(manifest) else None

    def missing(self, manifest: Manifest) -> list[str]:
        return sorted(manifest.files.keys() - self.volume.files(manifest.address))

    def get(self, address: str) -> Manifest:
        if manifest := self.find(address):
            return manifest
        raise UserError(f"{self.volume.url(address)} is no longer in the store")

    def fetch(self, manifest: Manifest, *, lazily: bool = False) -> Path:
        """A local folder whose files are proven to be the ones that the manifest lists."""
        volume = self.volume
        try:
            folder = volume.get(manifest.address, manifest.files, lazily=lazily)
        except Corrupt as error:
            place = volume.url(manifest.address)
            raise UserError(f"{error}; delete {place} to have it made again") from error
        if not volume.is_local:
            # The mirror may hold an artifact that was since deleted and made again.
            for name, file in files_in(folder):
                if name not in (*manifest.files, MANIFEST) and file.suffix != PARTIAL:
                    file.unlink(missing_ok=True)
            Storage(str(folder)).write(MANIFEST, manifest.model_dump_json(indent=2))
        return folder

    def publish(self, folder: Path, manifest: Manifest) -> None:
        """Adds the folder to what ranks delivered. Without the manifest, that is unfinished."""
        # A stage that starts from a copy of its parent has the parent's manifest.
        (folder / MANIFEST).unlink(missing_ok=True)
        volume, address = self.volume, manifest.address
        volume.remove(f"{address}/{MANIFEST}")
        for stale in volume.files(address) - manifest.files.keys():
            volume.remove(f"{address}/{stale}")
        volume.put(folder, address)
        volume.write(f"{address}/{MANIFEST}", manifest.model_dump_json(indent=2))

    def ancestry(self, manifests: Iterable[Manifest]) -> tuple[Manifest, ...]:
        """These artifacts and all their ancestors that are still in the store, parents first."""
        seen: set[str] = set()
        ordered: list[Manifest] = []

        def visit(manifest: Manifest) -> None:
            seen.add(manifest.address)
            for address in manifest.parents.values():
                if address not in seen and (parent := self.find(address)):
                    visit(parent)
            # A stage that ran again with the same result is one ancestor, not two.
            if all((m.stage, m.files) != (manifest.stage, manifest.files) for m in ordered):
                ordered.append(manifest)

        for manifest in manifests:
            visit(manifest)
        return tuple(ordered)


# A stage's unfinished work in `work/<key>/`, which only the lease's holder and its ranks touch.

POINTER = "latest.json"
OUT, RESULTS = "out", "results"
OWN_PART = "part-"
"""How the folders begin in which ranks other than the first write their files of the artifact."""
KEPT = 2


class _Pointer(Record):
    version: Literal[1] = 1
    seconds: float = 0.0
    checkpoints: list[Saved] = []


class WorkFolder:
    """Each checkpoint is a new folder, which counts once `latest.json` names it."""

    def __init__(self, volume: Storage, key: str) -> None:
        self._volume = volume
        self._key, self._folder = key, f"work/{key}"
        self._started = time.monotonic() - self._pointer().seconds
        self.out = volume.local(f"{self._folder}/{OUT}")

    @property
    def seconds(self) -> float:
        """Time at work, with that of earlier attempts up to their last checkpoint."""
        return time.monotonic() - self._started

    def begin(self) -> None:
        """Clears away what an earlier attempt left unfinished."""
        self.tidy()
        self.out.mkdir(parents=True)

    def tidy(self) -> None:
        """Keeps only the checkpoints that count."""
        self._remove_all_but(self.saved())

    def put(self, name: str, write: Callable[[Path], None]) -> dict[str, str]:
        # A machine that never commits would else keep a copy of every checkpoint.
        if not self._volume.is_local:
            for copy in self._volume.local(self._folder).glob("*/"):
                if copy.name not in (OUT, name) and not copy.name.startswith(
                    ("writing-", OWN_PART)
                ):
                    shutil.rmtree(copy, ignore_errors=True)
        folder = self._volume.scratch(f"{self._folder}/writing-{uuid.uuid4().hex}")
        try:
            write(folder)
            files = file_digests(files_in(folder))
            self._volume.put(folder, f"{self._folder}/{name}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return files

    def commit(
        self, name: str, files: Mapping[str, str], models: Mapping[int, Saved] | None = None
    ) -> None:
        kept = [Saved(name, dict(files), dict(models or {})), *self.saved()][:KEPT]
        self._point_to(kept)
        self._remove_all_but(kept, OUT, OWN_PART)

    def saved(self) -> list[Saved]:
        return self._pointer().checkpoints

    def fetch(self, saved: Saved, file: str) -> Path:
        return self._volume.get(f"{self._folder}/{saved.name}", {file: saved.files[file]}) / file

    def fetch_all(self, saved: Saved, *, lazily: bool = False) -> Path:
        return self._volume.get(f"{self._folder}/{saved.name}", saved.files, lazily=lazily)

    def drop(self, saved: Saved) -> None:
        self._point_to([other for other in self.saved() if other.name != saved.name])

    def append(self, text: str) -> None:
        """A file is named by its digest, so ranks need not agree on anything."""
        name = hashlib.sha256(text.encode()).hexdigest()
        self._volume.write(f"{self._folder}/{RESULTS}/{name}.json", text)
        self._point_to(self.saved())  # For the time at work.

    def appended(self) -> Iterator[str]:
        folder = f"{self._folder}/{RESULTS}"
        names = self._volume.names(folder)
        with ThreadPoolExecutor(TRANSFERS) as pool:
            texts = pool.map(self._volume.read, (f"{folder}/{name}" for name in names))
            for name, text in zip(names, texts, strict=True):
                if text and name == f"{hashlib.sha256(text).hexdigest()}.json":
                    yield text.decode()
                else:
                    logging.getLogger(__name__).warning(
                        "%s is damaged, so its results are computed again",
                        self._volume.url(f"{folder}/{name}"),
                    )

    def has_results(self) -> bool:
        return bool(self._volume.names(f"{self._folder}/{RESULTS}"))

    def drop_results(self) -> None:
        self._volume.remove(f"{self._folder}/{RESULTS}")

    def deliver(self, folder: Path, stage: str) -> dict[str, str]:
        """In a remote store straight to the artifact's address, since moving there is copying."""
        files, address = contents(folder), f"{stage}/{self._key}"
        if self._volume.is_local:
            address = f"{self._folder}/{OUT}"
        elif self._volume.read(f"{address}/{MANIFEST}") is not None:
            raise StoreFault(f"another run made {self._volume.url(address)} while this one stalled")
        self._volume.put(folder, address)
        return files

    def discard(self) -> None:
        self._volume.remove(self._folder)

    def _pointer(self) -> _Pointer:
        name = f"{self._folder}/{POINTER}"
        try:
            return _Pointer.model_validate_json(self._volume.read(name) or "{}")
        except ValidationError:
            logging.getLogger(__name__).warning(
                "%s is damaged or of another version, so the stage starts again",
                self._volume.url(name),
            )
            self._volume.remove(name)
            return _Pointer()

    def _point_to(self, checkpoints: list[Saved]) -> None:
        pointer = _Pointer(seconds=self.seconds, checkpoints=checkpoints)
        self._volume.write(f"{self._folder}/{POINTER}", pointer.model_dump_json())

    def _remove_all_but(self, checkpoints: list[Saved], *others: str) -> None:
        kept = (part.name for saved in checkpoints for part in (saved, *saved.models.values()))
        mirror = self._volume.local(self._folder)
        names = {*self._volume.names(self._folder), *(path.name for path in mirror.glob("*"))}
        for name in names - {POINTER, RESULTS, *kept}:
            if not name.startswith(others):
                self._volume.remove(f"{self._folder}/{name}")


# The right to work on one key. A process that is killed gives it up.

Check = Callable[[], None]
"""Raises `StoreFault` if another process has taken the lease over."""

RELEASED = "released"
MISSED_BEATS = 6


def lease(
    volume: Storage, key: str, waiting: Callable[[], None], beat: float = 10.0
) -> AbstractContextManager[Check]:
    """Blocks until the key is free, and calls `waiting` first if it is not."""
    name = f"leases/{key}"
    return _lock(volume, name, waiting) if volume.is_local else _beat(volume, name, waiting, beat)


@contextmanager
def _lock(volume: Storage, name: str, waiting: Callable[[], None]) -> Iterator[Check]:
    """The operating system drops a file lock with its process, and never before."""
    lock = FileLock(volume.local(name))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        waiting()
        lock.acquire()
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _beat(volume: Storage, name: str, waiting: Callable[[], None], beat: float) -> Iterator[Check]:
    """An object store has no locks, so the holder keeps rewriting the file of its term.

    Whoever creates the next term's file holds the lease. Nothing is ever deleted, so two that
    both find the holder dead cannot both take its place.
    """
    term = _claim(volume, name, waiting, beat)
    own, successor = f"{name}/{term}", f"{name}/{term + 1}"
    done = threading.Event()
    checked = time.monotonic()

    def renew() -> None:
        for count in itertools.count(1):
            if done.wait(beat):
                return
            _write(volume, own, str(count))

    def check() -> None:
        nonlocal checked
        # A lease that was whole less than a beat ago cannot have missed several since.
        if time.monotonic() - checked >= beat:
            if volume.read(successor) is not None:
                raise StoreFault(f"another run took over {volume.url(name)} while this one stalled")
            checked = time.monotonic()

    heart = threading.Thread(target=renew, daemon=True)
    heart.start()
    try:
        yield check
    finally:
        done.set()
        heart.join()
        _write(volume, own, RELEASED)


def _claim(volume: Storage, name: str, waiting: Callable[[], None], beat: float) -> int:
    """A holder is dead once its file stands still. Seeing that needs no agreement of clocks."""
    seen, since = None, 0.0
    while True:
        term = max(map(int, volume.names(name)), default=0)
        state = volume.read(f"{name}/{term}") if term else None
        free = state in (None, RELEASED.encode())
        if (term, state) != seen:
            if seen is None and not free:
                waiting()
            seen, since = (term, state), time.monotonic()
        dead = time.monotonic() - since > MISSED_BEATS * beat
        if (free or dead) and volume.create(f"{name}/{term + 1}", "0"):
            return term + 1
        time.sleep(beat / 10)


def _write(volume: Storage, name: str, state: str) -> None:
    """A lease that cannot be written runs out by itself."""
    try:
        volume.write(name, state)
    except StoreFault as error:
        logging.getLogger(__name__).warning("a lease was not written: %s", error)
