"""Users' files: which ones a path stands for, their text, and what none may exceed."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import logging
import lzma
import re
import reprlib
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from k3.chat.openai import read_json
from k3.config.inputs import STANDARD_LIBRARY
from k3.config.section import needs_extra
from k3.errors import UserError

# Which files a path, a glob or a URL stands for.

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


# What no user's file may exceed.

RECORD_SIZE = 2**25
"""Characters of a text record; bytes of a page or a picture."""
TOO_LARGE = "over the limit of 32 MiB a record"
NESTING = 64
TOO_DEEP = f"nested over the limit of {NESTING} levels"
EXPANSION, FREE_BYTES = 200, 2**26
"""A file may decompress to this many times its size, beyond that many bytes."""
MAX_BROKEN = 0.01
"""The default for the share of broken records that is borne."""


def check_expansion(url: str, unpacked: int, packed: int) -> None:
    if unpacked > FREE_BYTES + EXPANSION * packed:
        raise UserError(
            f"{url}: {packed:,} bytes decompress to {unpacked:,}, over the limit of 64 MiB plus "
            f"{EXPANSION} times the size; if that is as it should be, decompress the file first"
        )


# A file as a stream of bytes or of text, however it was compressed and encoded.

CHUNK = 2**20
DAMAGE = re.compile("[\udc80-\udcff]")
"""In decoded text, a byte that the file's encoding does not allow."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLE = 2**16
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
codecs.register_error("k3-damage", lambda error: ("\udcff", getattr(error, "end", 0)))


@contextmanager
def open_bytes(file: File) -> Iterator[BinaryIO]:
    """Compression is told by content, since downloads often gain or lose it under one name."""
    with file.open() as raw:
        packed = io.BufferedReader(_Counted(raw, file.url), _SAMPLE)
        magic = packed.peek(10)
        inner: Any
        if magic.startswith(b"\x1f\x8b"):
            inner = gzip.GzipFile(fileobj=packed)
        elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
            import pyarrow

            inner = pyarrow.CompressedInputStream(packed, "zstd")
        elif magic.startswith(b"BZh") and magic[4:10] == b"1AY&SY":
            inner = bz2.BZ2File(packed)
        elif magic.startswith(b"\xfd7zXZ\0"):
            inner = lzma.LZMAFile(packed)  # noqa: SIM115
        else:
            yield packed
            return
        with inner:
            yield io.BufferedReader(_Counted(inner, file.url, packed.raw), _SAMPLE)


class _Counted(io.RawIOBase):
    def __init__(self, stream: Any, url: str, packed: "_Counted | None" = None) -> None:
        self._stream, self._url, self._packed, self._count = stream, url, packed, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"{self._url}: damaged or cut short after {self._count:,} bytes: {error}"
            ) from None
        buffer[: len(data)] = data
        self._count += len(data)
        if self._packed:
            check_expansion(self._url, self._count, self._packed.tell())
        return len(data)


def text_chunks(file: File) -> Iterator[str]:
    """With Unix line ends and without a byte-order mark."""
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(file) as stream:
        block = stream.read(CHUNK)
        encoding = _wide_or_marked(block)
        if encoding is None and _binary(block[:1024]):
            raise UserError(f"{file.url}: byte {block.index(0)} is zero, so this is not text")
        decoder = None
        while block:
            if decoder is None and (encoding or not block.isascii()):
                block += stream.read(_SAMPLE)
                encoding = encoding or _narrow(block, file.url)
                decoder = codecs.getincrementaldecoder(encoding)("k3-damage")
            yield lines.decode(decoder.decode(block) if decoder else block.decode())
            block = stream.read(CHUNK)
        yield lines.decode(decoder.decode(b"", True) if decoder else "", True)


def _binary(start: bytes) -> bool:
    """An export may leave a stray zero in text, but not among other control codes."""
    return 0 in start and 25 * len(_CONTROL.findall(start)) > len(start)


def _wide_or_marked(start: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
        return marked
    even, odd = start[:512:2], start[1:512:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if 2 * high.count(0) > len(high) > 1 and 20 * low.count(0) < len(low):
            return name
    return None


def _narrow(block: bytes, url: str) -> str:
    """Decided by the first bytes beyond ASCII. Later ones that do not fit count as damage."""
    text = codecs.getincrementaldecoder("utf-8")("k3-damage").decode(block)
    damaged = text.count("\udcff")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if 2 * damaged <= beyond_ascii and (beyond_ascii or len(block) > CHUNK):
        return "utf-8"
    # Western text has its accents one or two at a time; other scripts come in whole words.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    if 2 * sum(run for run in runs if run > 2) <= sum(runs):
        return "cp1252"
    with needs_extra("data", f"{url} is not UTF-8, and telling its encoding"):
        from resiliparse.parse.encoding import detect_encoding

    if not (guess := detect_encoding(block)) or codecs.lookup(guess).name == "utf-8":
        raise UserError(f"{url}: its encoding is unknown; save it as UTF-8")
    logging.getLogger(__name__).warning("%s: not UTF-8; read as %s", url, guess)
    return guess


# One record of a user's file, whole or broken.


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    """Where the record starts; in a binary file, its number."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Broken:
    place: Place
    reason: str
    """One of a few, by which records are counted."""
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.reason, self.detail)))


@dataclass(frozen=True)
class FileRecord:
    place: Place
    fields: dict[str, Any]
    """By `plain_key`. A bare string is under `text`, and a bare list under `messages`."""

    def get(self, *keys: str) -> Any:
        return first_of(self.fields, keys)

    def text(self, *keys: str) -> str:
        """Empty if there is none. A spreadsheet's or a JSON file's number is text too."""
        value = self.get(*keys)
        if isinstance(value, str | int | float | None):
            return "" if value is None else str(value)
        key = next(key for key in keys if self.fields.get(key) is value)
        raise UserError(f"{key}: expected text, got {reprlib.repr(value)}")

    def nested(self, *keys: str) -> Any:
        """A list or an object, which a table's cell holds as JSON; other text stays text."""
        return unpacked(self.get(*keys))

    def lacks(self, wanted: str) -> UserError:
        return UserError(f"no {wanted} among the keys {reprlib.repr(list(self.fields))}")


def first_of(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """The first value that is neither missing, null nor empty text."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def unpacked(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return read_json(value)
        except ValueError:
            return value
    return value


def plain_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Where two keys differ only in spelling, the first that has a value counts."""
    plain: dict[str, Any] = {}
    for key, value in fields.items():
        if plain.get(key := plain_key(key)) in (None, ""):
            plain[key] = value
    return plain


@lru_cache(maxsize=1024)
def plain_key(key: str) -> str:
    """`Tool Calls`, `toolCalls` and `TOOL-CALLS` are all `tool_calls`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", key.replace("\ufeff", ""))
    return "_".join(words.replace("-", " ").lower().split())
