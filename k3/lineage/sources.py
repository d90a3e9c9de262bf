"""The user's files that a stage read, each with its digest."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from k3.artifacts.digest import digest
from k3.artifacts.volume import Volume
from k3.errors import UserError
from k3.records.manifest import Identity, Record

FOLDER = "sources"


class SourceFile(NamedTuple):
    name: str
    bytes: int
    digest: str
    """SHA-256, or an object store's own checksum."""


class Source(Record):
    path: str
    """The file, folder, glob or URL, as the recipe has it."""
    files: list[SourceFile]

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name or self.path

    @property
    def digest(self) -> str:
        return digest({file.name: file.digest for file in self.files})

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)


class _Stored(Record):
    version: Literal[1] = 1
    sources: list[Source] = []


def public(path: str) -> str:
    """Without the password or the signature that a URL may hold."""
    if not path.startswith(("http://", "https://")):
        return path
    parts = urlsplit(path)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def write_sources(volume: Volume, identity: Identity, sources: Sequence[Source]) -> None:
    """The settings' digest covers the files' contents, so it can name their list."""
    volume.write(_name(identity), _Stored(sources=list(sources)).model_dump_json())


def read_sources(volume: Volume, identity: Identity) -> list[Source]:
    try:
        return _Stored.model_validate_json(volume.read(_name(identity)) or "{}").sources
    except ValidationError as error:
        place = volume.url(_name(identity))
        raise UserError(f"{place} is damaged or of another version; delete it") from error


def _name(identity: Identity) -> str:
    return f"{FOLDER}/{identity.settings[:32]}.json"
