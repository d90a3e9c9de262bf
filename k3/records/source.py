"""The source files that a module computes with, found without importing it."""

import ast
import importlib.util
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

# Recipes enter a key by value, and neither logging nor the top-level package changes a result.
_IGNORED = re.compile(r"k3(\.(config|lineage)(\..*)?)?")
_NATIVE = (".cpp", ".h", ".c", ".cu", ".cuh", ".hpp")
_NAMED_MODULE = re.compile(r"(k3(?:\.\w+)+)(?::\w+)?")


def closure(modules: Iterable[str]) -> dict[str, Path]:
    """Files by a name that is the same wherever they are installed.

    Imports are followed into `k3`, into the packages of `modules`, and into a plug-in's neighbours
    in the user's own folder. Other libraries are pinned by the environment, not by the key.
    """
    pending = list(modules)
    roots = {top: _root(top) for top in {"k3", *(name.partition(".")[0] for name in pending)}}
    own = [root for top, root in roots.items() if top != "k3" and root and not _installed(root)]
    seen: set[str] = set()
    files: dict[str, Path] = {}
    while pending:
        name = pending.pop()
        if name in seen or not name or _IGNORED.fullmatch(name):
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        home = roots.get(name.partition(".")[0])
        for root in [home] if home else own:
            if file := _file(root, name):
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                pending += _references(file.read_bytes(), package, str(file))
                for path in (file, *(p for p in file.parent.iterdir() if p.suffix in _NATIVE)):
                    files[path.relative_to(root).as_posix()] = path
    return dict(sorted(files.items()))


def _root(top: str) -> Path | None:
    """The folder in which a top-level module or package lies."""
    spec = importlib.util.find_spec(top)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    return Path(spec.origin).parent if spec and spec.origin else None


def _installed(root: Path) -> bool:
    return root.name in ("site-packages", "dist-packages")


def _file(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    return next((p for p in (path / "__init__.py", Path(f"{path}.py")) if p.is_file()), None)


@cache
def _references(source: bytes, package: str, filename: str) -> tuple[str, ...]:
    """Whatever may name a module, in a function's body too. Names of no module do no harm."""
    nodes = ast.walk(ast.parse(source, filename))
    return tuple(name for node in nodes for name in _names(node, package))


def _names(node: ast.AST, package: str) -> Iterator[str]:
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names, level=level):
            base = importlib.util.resolve_name("." * level + (module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in names)
        # A module that is imported by its name, or a script beside this file that is run by path.
        case ast.Constant(value=str(text)) if named := _NAMED_MODULE.fullmatch(text):
            yield named[1]
        case ast.Constant(value=str(text)) if script := re.fullmatch(r"(\w+)\.py", text):
            yield f"{package}.{script[1]}".lstrip(".")
