"""Which files a path, a glob or a URL stands for."""

import glob
import hashlib
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from k3.config.inputs import STANDARD_LIBRARY
from k3.errors import UserError

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

# Tests and tools that distributions leave out, and generated tables that nearly repeat each other.
_NOT_THE_LIBRARY = ("site-packages", "dist-packages", "test", "idlelib", "encodings", "config-")
_CHECKSUMS = ("blob_id", "ETag", "etag", "md5Hash", "crc32c")


@dataclass(frozen=True)
class File:
    name: str
    """Within its source, wherever that lies."""
    url: str
    size: int
    checksum: str = ""
    """An object store's own, which spares a download."""

    @property
    def suffix(self) -> str:
        """In lower case, and under any compression's."""
        path = PurePosixPath(self.name.lower())
        return (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix

    @property
    def packed(self) -> bool:
        return self.name.lower().endswith((*COMPRESSED, ".parquet", ".pq"))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with _reporting(self.url):
            if "://" in self.url:
                fs, path = _filesystem(self.url)
                stream = fs.open(path, "rb")
            else:
                stream = Path(self.url).open("rb")  # noqa: SIM115
        with stream:
            yield stream

    def digest(self) -> str:
        if self.checksum:
            return self.checksum
        total = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(2**20):
                total.update(block)
        return total.hexdigest()


def list_files(source: str | Path) -> list[File]:
    """In a fixed order, at any depth, and without hidden ones."""
    source = str(source)
    if source == STANDARD_LIBRARY:
        return _standard_library()
    if "://" not in source and Path(source).is_file():
        return [File(Path(source).name, source, Path(source).stat().st_size)]
    with _reporting(source):
        files = sorted(_found(source), key=lambda file: file.name)
    if not files:
        raise UserError(f"{source}: there is no such file, and no folder or glob with files in it")
    return files


def _found(source: str) -> Iterator[File]:
    if "://" not in source:
        source = str(Path(source).absolute())
    fs, path = _filesystem(source)
    if source.startswith(("http://", "https://")):  # A query may hold a glob's characters.
        name = source.partition("?")[0].rpartition("/")[2]
        yield _file(name, source, fs.info(source))
        return
    entries: dict[str, dict[str, Any]]
    if fs.isfile(path):
        root, entries = path.rpartition("/")[0], {path: fs.info(path)}
    elif glob.has_magic(path) and not fs.isdir(path):
        root, entries = re.split(r"[*?[]", path)[0].rpartition("/")[0], fs.glob(path, detail=True)
    else:
        root, entries = path.rstrip("/"), {path: {"type": "directory"}}
    for found, info in list(entries.items()):
        if info["type"] == "directory":
            entries |= fs.find(found, detail=True)
    for found, info in entries.items():
        name = found.removeprefix(root).lstrip("/")
        hidden = found != path and any(part.startswith(".") for part in name.split("/"))
        if hidden or info["type"] == "directory":
            continue
        if info.get("islink") and fs.isdir(found):
            raise UserError(f"{found}: a link to a folder is not followed; name that folder itself")
        yield _file(name, fs.unstrip_protocol(found) if "://" in source else found, info)


def _file(name: str, url: str, info: dict[str, Any]) -> File:
    checksum = next((str(info[key]) for key in _CHECKSUMS if info.get(key)), "")
    return File(name, url.removeprefix("file://"), info.get("size") or 0, checksum)


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    fs, path = fsspec.url_to_fs(url)
    return fs, path


@contextmanager
def _reporting(url: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each store's client has exceptions of its own.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise UserError(f"{url}: cannot be read: {cause}") from None


def _standard_library() -> list[File]:
    root = Path(sysconfig.get_path("stdlib"))
    folders = (p for p in root.iterdir() if not p.name.startswith(_NOT_THE_LIBRARY))
    nested = (path for folder in folders if folder.is_dir() for path in folder.rglob("*.py"))
    files = [
        File(path.relative_to(root).as_posix(), str(path), path.stat().st_size)
        for path in (*root.glob("*.py"), *nested)
        if not {"test", "tests"} & set(path.relative_to(root).parts)
        and not path.name.startswith("_sysconfigdata")
    ]
    return sorted(files, key=lambda file: file.name)
