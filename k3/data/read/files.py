"""Users' files: which ones a path stands for, their bytes and text, and what none may exceed."""

import glob
import hashlib
import io
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from charset_normalizer import is_binary
from xopen import xopen

from k3.config.inputs import STANDARD_LIBRARY
from k3.data.read.fields import FileRecord as FileRecord
from k3.encoding import decode_blocks
from k3.errors import UserError

RECORD_SIZE = 2**25
"""Characters of a text record; bytes of a page or an image."""
TOO_LARGE = "over the limit of 32 MiB a record"
NESTING = 64
TOO_DEEP = f"nested over the limit of {NESTING} levels"
EXPANSION, FREE_BYTES = 200, 2**26
"""A file may decompress to this many times its size, beyond that many bytes."""
MAX_BROKEN = 0.01
"""The default for the share of broken records that is borne."""
CHUNK = 2**20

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


def check_expansion(url: str, unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + EXPANSION * packed:
        raise UserError(
            f"{url}: {packed:,} bytes decompress to {unpacked:,}, over the limit of 64 MiB plus "
            f"{EXPANSION} times the size; if that is as it should be, decompress the file first"
        )


@contextmanager
def open_bytes(file: File) -> Iterator[BinaryIO]:
    """Decompressed. xopen is given no name, since downloads often gain or lose compression."""
    # pzstd's files start with a frame that xopen does not know by its content.
    kind = "zst" if file.name.lower().endswith((".zst", ".zstd")) else None
    with file.open() as raw:
        packed = _Counted(raw, file.url)
        with xopen(io.BufferedReader(packed), "rb", threads=0, format=kind) as stream:
            yield io.BufferedReader(_Counted(stream, file.url, packed), 2**16)


def text_chunks(file: File) -> Iterator[str]:
    """With Unix line ends and without a byte-order mark."""
    with open_bytes(file) as stream:
        blocks = iter(lambda: stream.read(CHUNK) + stream.readline(CHUNK), b"")
        first = next(blocks, b"")
        if 0 in first[:1024] and is_binary(first[:1024], threshold=1.5):
            raise UserError(f"{file.url}: byte {first.index(0)} is zero, so this is not text")
        yield from decode_blocks(chain([first], blocks), file.url)


class _Counted(io.RawIOBase):
    def __init__(self, stream: BinaryIO, url: str, packed: "_Counted | None" = None) -> None:
        self._stream, self._url, self._packed, self._count = stream, url, packed, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except UserError:
            raise
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise UserError(
                f"{self._url}: damaged or cut short after {self._count:,} bytes: {error}"
            ) from None
        buffer[: len(data)] = data
        self._count += len(data)
        if self._packed:
            check_expansion(self._url, self._count, self._packed.tell())
        return len(data)
