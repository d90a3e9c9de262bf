"""Which files a recipe's `data.text` stands for."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from k3.config.data import STANDARD_LIBRARY
from k3.errors import UserError

JSON_SUFFIXES = frozenset({".jsonl", ".ndjson", ".json"})
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".markdown", ".rst", ".py"})

# Tests and tools that distributions leave out, and generated tables that nearly repeat each other.
_NOT_THE_LIBRARY = ("site-packages", "dist-packages", "test", "idlelib", "encodings", "config-")


def source_files(text: str) -> list[tuple[str, Path]]:
    """Each file's name within the source, and its path, in a fixed order."""
    if text == STANDARD_LIBRARY:
        root = Path(sysconfig.get_path("stdlib"))
        folders = (p for p in root.iterdir() if not p.name.startswith(_NOT_THE_LIBRARY))
        nested = (path for folder in folders if folder.is_dir() for path in folder.rglob("*.py"))
        paths = [
            path
            for path in (*root.glob("*.py"), *nested)
            if not {"test", "tests"} & set(path.relative_to(root).parts)
            and not path.name.startswith("_sysconfigdata")
        ]
    elif (root := Path(text)).is_file():
        return [(root.name, root)]
    elif root.is_dir():
        paths = [path for path in _visible(root) if _readable(path)]
    else:
        raise UserError(f"data.text: {text} does not exist")
    if not paths:
        kinds = ", ".join(sorted(JSON_SUFFIXES | TEXT_SUFFIXES))
        raise UserError(f"data.text: {root} holds no file that ends in {kinds}")
    return sorted((path.relative_to(root).as_posix(), path) for path in paths)


def passed_over(text: str) -> list[Path]:
    """The files of a user's folder that are of no kind that is read."""
    if text == STANDARD_LIBRARY:
        return []
    return sorted(path for path in _visible(Path(text)) if not _readable(path))


def _visible(root: Path) -> Iterator[Path]:
    for path in root.rglob("*"):
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(root).parts):
            yield path


def _readable(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES | TEXT_SUFFIXES
