"""A folder on any fsspec file system, and the digests of files. A remote folder is mirrored."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import BinaryIO

import fsspec
from filelock import FileLock
from fsspec.implementations.local import LocalFileSystem

import k3.local  # noqa: F401
from k3.config.site import home
from k3.errors import UserError, causes

# SHA-256 of files and of values.


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digests(files: Iterable[tuple[str, Path]]) -> dict[str, str]:
    return {name: file_digest(path) for name, path in files}


def files_in(folder: Path) -> list[tuple[str, Path]]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path.relative_to(folder).as_posix(), path) for path in paths]


# A checkpoint of unfinished work, as the store lists it.


@dataclass(frozen=True)
class Saved:
    name: str
    files: dict[str, str]
    """Each file's SHA-256."""
    models: dict[int, "Saved"] = field(default_factory=dict)
    """Whole models that stay for as long as this checkpoint does, by step."""


class Corrupt(Exception):
    """A stored file is missing, or is not what its digest says. The message names it."""


# A folder on any fsspec file system. A local one is used in place; a remote one is mirrored.

PARTIAL = ".partial"
TRANSFERS = 8
"""Files that are moved or hashed at once."""
LOST_RACE = (409, 412)
"""S3's answers to a conditional write that came second. s3fs knows only Amazon's wording of one."""


class StoreFault(OSError):
    """The store failed for a reason that may pass, so trying again is worthwhile."""


def s3_status(error: BaseException) -> int | None:
    """The HTTP status behind an error that botocore began."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    found = (r.get("ResponseMetadata", {}) for r in responses if isinstance(r, dict))
    return next((metadata.get("HTTPStatusCode") for metadata in found), None)


class Storage:
    def __init__(self, url: str) -> None:
        try:
            # Other machines change the store, so a listing is never kept.
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UserError(f"the store {url} cannot be opened: {error}") from error
        self._root: str = root.rstrip("/")
        self.is_local = isinstance(self._fs, LocalFileSystem)
        self._mirror = Path(root) if self.is_local else home() / "mirror" / digest(url)[:12]

    def url(self, name: str) -> str:
        return self._path(name) if self.is_local else self._fs.unstrip_protocol(self._path(name))

    def local(self, name: str) -> Path:
        return self._mirror / name

    def names(self, folder: str) -> list[str]:
        with self._reaching(), suppress(FileNotFoundError):
            paths = self._fs.ls(self._path(folder), detail=False)
            names = (path.rstrip("/").rpartition("/")[2] for path in paths)
            return sorted(name for name in names if not name.endswith(PARTIAL))
        return []

    def files(self, folder: str) -> set[str]:
        """At any depth, by their paths within it."""
        with self._reaching():
            paths = self._fs.find(self._path(folder))
        return {path.removeprefix(self._path(f"{folder}/")) for path in paths}

    def size(self, folder: str) -> int:
        with self._reaching(), suppress(FileNotFoundError):
            return int(self._fs.du(self._path(folder)))
        return 0

    def read(self, name: str) -> bytes | None:
        with self._reaching(), suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def write(self, name: str, content: str) -> None:
        """A reader sees the old content or the new, never a part."""
        if not self.is_local:
            with self._reaching():
                self._fs.pipe_file(self._path(name), content.encode())
            return
        with _replacing(self.local(name)) as partial, partial.open("wb") as file:
            file.write(content.encode())
            file.flush()
            os.fsync(file.fileno())

    def create(self, name: str, content: str) -> bool:
        """Of several machines that create one name in a remote store, exactly one succeeds."""
        with self._reaching():
            try:
                self._fs.pipe_file(self._path(name), content.encode(), mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or s3_status(error) in LOST_RACE:
                    return False
                raise
        return True

    def scratch(self, name: str) -> Path:
        """An empty local folder, from which `put` can move files without copying them."""
        folder = self.local(name)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        return folder

    def put(self, folder: Path, name: str) -> None:
        """Moves the folder's files into `name`, beside any that are there."""

        def move(relative: str, file: Path) -> None:
            if not self.is_local:
                self._fs.put_file(str(file), self._path(f"{name}/{relative}"))
            target = self.local(f"{name}/{relative}")
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)

        with self._reaching(), ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(lambda entry: move(*entry), files_in(folder)))

    def get(self, name: str, files: Mapping[str, str], *, lazily: bool = False) -> Path:
        """The local folder of `name`, in which these files are proven to have these digests.

        `lazily` leaves the files of sharded weights in a remote store until they are `demand`ed.
        """
        now = {}
        for file, expected in files.items():
            if lazily and not self.is_local and PurePath(file).match(WEIGHT_FILES):
                _lazy[self.local(f"{name}/{file}")] = self, f"{name}/{file}", expected
            else:
                _lazy.pop(self.local(f"{name}/{file}"), None)
                now[f"{name}/{file}"] = expected
        with self._reaching(), ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(self._get_file, now, now.values()))
        return self.local(name)

    def remove(self, name: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.rm(self._path(name), recursive=True)
        if self.local(name).is_dir():
            shutil.rmtree(self.local(name))

    def _get_file(self, name: str, expected: str) -> None:
        file = self.local(name)
        if file.is_file() and file_digest(file) == expected:
            return
        if not self.is_local:
            # A machine's ranks all ask at once, and one download serves them all.
            with FileLock(self.local(f".locks/{expected}")):
                if not (file.is_file() and file_digest(file) == expected):
                    with suppress(FileNotFoundError), _replacing(file) as partial:
                        self._fs.get_file(self._path(name), str(partial))
            if file.is_file() and file_digest(file) == expected:
                return
        raise Corrupt(f"{self.url(name)} is missing or has changed")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Each remote file system's client has exceptions of its own, such as botocore's."""
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, Corrupt | UserError):
                raise
            raise StoreFault(f"the store {self.url('')} failed: {error}") from error


# Files that a machine downloads only if one of its ranks reads them.

WEIGHT_FILES = "model-*.safetensors"
_lazy: dict[Path, tuple[Storage, str, str]] = {}
"""By its place in the mirror: each one's store, name and digest. It is no file, so that no
checkpoint from elsewhere can name an address to fetch from."""


def is_lazy(path: Path) -> bool:
    return path in _lazy


@contextmanager
def peeking(path: Path) -> Iterator[BinaryIO]:
    """Opens any file for a few bytes, such as its header, and leaves a lazy one in its store."""
    if path not in _lazy:
        with path.open("rb") as file:
            yield file
        return
    volume, name, _ = _lazy[path]
    with volume._reaching(), volume._fs.open(volume._path(name), cache_type="none") as file:
        yield file


def demand(*paths: Path) -> None:
    """Downloads and verifies those of these files that are lazy."""

    def download(path: Path) -> None:
        volume, name, expected = _lazy[path]
        try:
            with volume._reaching():
                volume._get_file(name, expected)
        except Corrupt as error:
            raise UserError(f"{error}; delete its folder to have it made again") from error
        del _lazy[path]

    if wanted := _lazy.keys() & paths:
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(download, wanted))


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
