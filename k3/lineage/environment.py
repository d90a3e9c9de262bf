"""The code and the libraries that this process runs with."""

import json
import platform
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from k3.records.manifest import Record

RUNTIME = ("torch", "numpy", "safetensors", "tokenizers")
"""With k3's own version, these decide what a stored model computes."""


class Environment(Record):
    k3: str
    commit: str | None
    """None if k3 came from neither a checkout nor a git URL."""
    dirty: bool
    """Whether the checkout's tracked files differed from the commit."""
    python: str
    platform: str
    packages: dict[str, str]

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
        commit=commit,
        dirty=dirty,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        packages=_packages(),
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
