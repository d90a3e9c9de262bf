"""What a stage was made from: the user's files, the code and the libraries."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import ValidationError

from k3.errors import UserError
from k3.records.manifest import Identity, Record
from k3.records.storage import Storage, digest

# The user's files that a stage read, each with its digest.

FOLDER = "sources"


class SourceFile(NamedTuple):
    name: str
    bytes: int
    digest: str
    """SHA-256, or an object store's own checksum."""


class DataSource(Record):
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
    sources: list[DataSource] = []


def public(path: str) -> str:
    """Without the password or the signature that a URL may hold."""
    if not path.startswith(("http://", "https://")):
        return path
    parts = urlsplit(path)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def write_sources(volume: Storage, identity: Identity, sources: Sequence[DataSource]) -> None:
    """The settings' digest covers the files' contents, so it can name their list."""
    volume.write(_name(identity), _Stored(sources=list(sources)).model_dump_json())


def read_sources(volume: Storage, identity: Identity) -> list[DataSource]:
    try:
        return _Stored.model_validate_json(volume.read(_name(identity)) or "{}").sources
    except ValidationError as error:
        place = volume.url(_name(identity))
        raise UserError(f"{place} is damaged or of another version; delete it") from error


def _name(identity: Identity) -> str:
    return f"{FOLDER}/{identity.settings[:32]}.json"


# The code and the libraries that this process runs with.

RUNTIME = ("torch", "numpy", "safetensors", "tokenizers")
"""With k3's own version, these decide what a stored model computes."""


class Environment(Record):
    k3: str
    commit: str | None
    """None if k3 came from no checkout, no git URL and no image that knows its commit."""
    dirty: bool
    """Whether the checkout's tracked files differed from the commit."""
    python: str
    platform: str
    packages: dict[str, str]
    image: str | None = None
    """The container's, on a cluster."""

    @property
    def code(self) -> str:
        commit = f" at {self.commit[:10]}" if self.commit else ""
        return f"k3 {self.k3}{commit}{', edited' if self.dirty else ''}"

    def requirements(self, *, runtime: bool = False) -> str:
        packages = self.packages | {"k3": self.k3}
        names = [n for n in sorted(packages) if not runtime or n in ("k3", "mlflow", *RUNTIME)]
        return "".join(f"{name}=={packages[name]}\n" for name in names)


@cache
def environment() -> Environment:
    installed = distribution("k3")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    commit, dirty = _checkout() or (origin.get("vcs_info", {}).get("commit_id"), False)
    return Environment(
        k3=installed.version,
        commit=commit or os.environ.get("K3_COMMIT") or None,
        dirty=dirty,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        packages=_packages(),
        image=os.environ.get("K3_IMAGE"),
    )


def _checkout() -> tuple[str, bool] | None:
    """Git is not asked about a folder further up, which would be the user's own project."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    with suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(command, cwd=root, capture_output=True, check=True, timeout=10)
        lines = status.stdout.decode(errors="replace")
        if head := re.search(r"^# branch\.oid ([0-9a-f]+)$", lines, re.MULTILINE):
            return head[1], any(not line.startswith("#") for line in lines.splitlines())
    return None


def _packages() -> dict[str, str]:
    """From the folders' names, since reading each package's metadata takes most of a second."""
    folders = (folder for entry in reversed(sys.path) for folder in Path(entry).glob("*.dist-info"))
    named = (folder.stem.partition("-") for folder in folders)
    found = {re.sub(r"[_.]+", "-", name).lower(): version for name, _, version in named}
    return dict(sorted(found.items()))
