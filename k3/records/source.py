"""The code that a function computes with, found and hashed without importing it.

The unit is a module's top-level statement, as a syntax tree without comments and docstrings. A
definition counts once something that counts names it; any other statement counts with its module.
"""

import ast
import hashlib
import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from k3.errors import UserError
from k3.records.storage import digest, file_digest

K3_ROOT = Path(__file__).parents[2]
# Neither logging nor the top-level package changes a result.
_IGNORED = re.compile(r"k3(\.lineage(\..*)?)?")
_NATIVE = (".cpp", ".h", ".c", ".cu", ".cuh", ".hpp")
_NAMED = re.compile(r"k3(\.\w+)+(:\w+)?")
_WRAPPERS = {"cache", "lru_cache", "contextmanager", "asynccontextmanager", "no_grad", "dataclass"}
"""Decorators that only wrap. Any other may register its function somewhere."""
_REFLECTION = {"globals", "vars", "eval", "exec", "modules"}
_READS_DOCSTRINGS = {"__doc__", "getdoc", "declare"}

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Code:
    files: dict[str, Path]
    """By a name that is the same wherever they are installed."""
    digest: str


def code_of(
    references: Iterable[str], *, chosen: Collection[str] = (), documented: Collection[str] = ()
) -> Code:
    """All that `package.module:name` or `package.module` can reach.

    Names are followed into `k3`, into the packages of `references`, and into a plug-in's neighbours
    in the user's own folder. Other libraries are pinned by the environment, not by the key. Of the
    built-in environments, only those count that are `chosen` or that the code names. The modules
    of `documented` keep their docstrings, as a tool's is part of the prompt.
    """
    search = _Search(list(references), {name.partition(":")[0] for name in documented})
    search.words.update(chosen)
    while search.pending:
        while search.pending:
            search.follow(search.pending.pop())
        search.pending += (search.offered.pop(word) for word in search.words & set(search.offered))
    return search.code()


class _Search:
    def __init__(self, references: list[str], documented: Collection[str]) -> None:
        self.pending = [reference.replace(":", ".") for reference in references]
        self.words: set[str] = set()
        self.offered: dict[str, str] = {}
        self._documented = documented
        self._roots = {top: _root(top) for top in {n.partition(".")[0] for n in self.pending}}
        self._own = [root for root in self._roots.values() if root and is_users(root)]
        self._roots["k3"] = K3_ROOT
        self._followed: set[str] = set()
        self._modules: dict[str, _Module | None] = {}
        self._counted: defaultdict[_Module, set[_Statement]] = defaultdict(set)

    def follow(self, path: str) -> None:
        """`path` is a module's name, and perhaps names within it."""
        if path in self._followed:
            return
        self._followed.add(path)
        parts = path.split(".")
        for depth in range(1, len(parts) + 1):
            if (module := self._open(".".join(parts[:depth]))) is None:
                continue
            name, rest = parts[depth : depth + 1], parts[depth + 1 :]
            is_package = bool(name and self._open(".".join(parts[: depth + 1])))
            if name and name[0] in module.imports and not is_package:
                self.pending += (".".join([target, *rest]) for target in module.imports[name[0]])
            if name and name[0] in module.definitions:
                self._count(module, module.definitions[name[0]])
            elif not is_package and not (name and name[0] in module.imports):
                self._count(module, module.statements)
                self.pending += (target for own in module.imports.values() for target in own)

    def code(self) -> Code:
        files, digests = {}, {}
        for module, counted in self._counted.items():
            files[module.label] = module.file
            keeps = module.name in self._documented or module.reads_docstrings
            own = [s for s in module.statements if s in counted]
            # Where a definition stands in its file changes nothing.
            own.sort(key=lambda statement: statement.names)
            digests[module.label] = [s.with_docstrings if keeps else s.meaning for s in own]
            for path in _native_files(module.file.parent):
                label = Path(module.label).with_name(path.name).as_posix()
                files[label], digests[label] = path, [_native_digest(path, module.is_k3)]
        return Code(dict(sorted(files.items())), digest({k: v for k, v in digests.items() if v}))

    def _open(self, name: str) -> "_Module | None":
        if name not in self._modules:
            home = self._roots.get(top := name.partition(".")[0])
            roots = [] if _IGNORED.fullmatch(name) else [home] if home else self._own
            found = (_read(root, name) if top != "k3" else _read_k3(name) for root in roots)
            if module := self._modules.setdefault(name, next(filter(None, found), None)):
                self._count(module, (s for s in module.statements if not s.names))
                self._counted.setdefault(module, set())
                for loaded in () if module.is_k3 else module.loads:
                    for end in range(loaded.count(".") + 1):
                        self._open(loaded.rsplit(".", end)[0])
        return self._modules[name]

    def _count(self, module: "_Module", statements: Iterable["_Statement"]) -> None:
        for statement in statements:
            if statement not in self._counted[module]:
                self._counted[module].add(statement)
                self.pending += statement.references
                self.words |= statement.words
                self.offered |= statement.offered


class _Module:
    def __init__(self, name: str, file: Path, label: str, source: bytes) -> None:
        self.name, self.file, self.label = name, file, label
        self.is_k3 = name.startswith("k3.")
        self.package = name if file.stem == "__init__" else name.rpartition(".")[0]
        try:
            body = ast.parse(source, str(file)).body
        except SyntaxError as error:
            raise UserError(f"{file}:{error.lineno}: {error.msg}") from None
        outside = list(_outside_definitions(body))
        self.imports = _imports(outside, self.package)
        """What each imported name stands for."""
        self.loads = [path for node in outside for path in _loaded(node, self.package)]
        used = set() if self.is_k3 else set(re.findall(r"\w+", source.decode(errors="replace")))
        self.reads_docstrings = bool(used & _READS_DOCSTRINGS)
        self.statements = [
            _Statement(node, self, () if used & _REFLECTION else _defined(node, self.is_k3))
            for node in body
            if not _is_text(node) and not (_is_import(node) and "*" not in _bound(node))
        ]
        self.definitions = defaultdict[str, list[_Statement]](list)
        for statement in self.statements:
            for defined in _bound(statement.node):
                self.definitions[defined].append(statement)


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    module: _Module
    names: tuple[str, ...]
    """What it defines; empty if it counts whenever its module does."""

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.node))

    @cached_property
    def _paths(self) -> list[list[str]]:
        return list(_dotted(self._nodes))

    @cached_property
    def offered(self) -> dict[str, str]:
        """A table of built-in environments by name."""
        tables = (node for node in self._nodes if isinstance(node, ast.Dict))
        entries = (
            entry for table in tables for entry in zip(table.keys, table.values, strict=True)
        )
        return {
            key.value: value.value.replace(":", ".")
            for key, value in entries
            if isinstance(key, ast.Constant) and isinstance(key.value, str)
            if isinstance(value, ast.Constant) and isinstance(value.value, str)
            if value.value.startswith("k3.envs.")
        }

    @cached_property
    def words(self) -> set[str]:
        constants = (node.value for node in self._nodes if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str)} - set(self.offered)

    @cached_property
    def references(self) -> list[str]:
        """Whatever may name a module or a definition. Names of neither do no harm."""
        module = self.module
        imports = _imports(self._nodes, module.package)
        found = {*imports.get("*", ())}
        # A string may be an annotation, or the argument of `getattr`.
        quoted = (name for word in self.words for name in _names_in(word))
        for first, *rest in (*self._paths, *([name] for name in quoted)):
            targets = [*imports.get(first, ()), *module.imports.get(first, ())]
            targets += [f"{module.name}.{first}"] * (first in module.definitions)
            found |= {".".join([target, *rest]) for target in targets}
        for word in self.words:
            if _NAMED.fullmatch(word) and word.replace(":", ".") not in self.offered.values():
                found.add(word.replace(":", "."))
            elif script := re.fullmatch(r"(\w+)\.py", word):  # One beside this file, run by path.
                found.add(f"{module.package}.{script[1]}".lstrip("."))
        if not module.is_k3:
            found |= {path for node in self._nodes for path in _loaded(node, module.package)}
        return sorted(found)

    @cached_property
    def with_docstrings(self) -> str:
        return self._hashed(docstrings=True)

    @cached_property
    def meaning(self) -> str:
        return self._hashed(docstrings=False)

    def _hashed(self, *, docstrings: bool) -> str:
        """With what its imported names stand for, which is written elsewhere in the file."""
        names = {first for first, *_ in self._paths} & set(self.module.imports)
        imported = {name: self.module.imports[name] for name in sorted(names)}
        return hashlib.sha256(f"{_spelt(self.node, docstrings)}{imported}".encode()).hexdigest()


def _spelt(node: object, docstrings: bool) -> str:
    """Like `ast.dump`. A tool's docstring always stays, since the model reads it."""
    if isinstance(node, list):
        kept = (part for part in node if docstrings or not _is_text(part))
        return f"[{','.join(_spelt(part, docstrings) for part in kept)}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    docstrings = docstrings or (isinstance(node, Definition) and "tool" in _decorators(node))
    fields = (_spelt(value, docstrings) for _, value in ast.iter_fields(node))
    return f"{type(node).__name__}({','.join(fields)})"


def _is_text(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )


def _is_import(node: ast.AST) -> bool:
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return all(map(_is_import, node.body))
    return isinstance(node, ast.Import | ast.ImportFrom)


def _decorators(node: Definition) -> set[str]:
    return {ast.unparse(d).partition("(")[0].rpartition(".")[2] for d in node.decorator_list}


def _bound(node: ast.stmt) -> list[str]:
    if isinstance(node, Definition):
        return [node.name]
    if isinstance(node, ast.ImportFrom):
        return [alias.name for alias in node.names]
    names = (part for part in _outside_definitions([node]) if isinstance(part, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _defined(node: ast.stmt, is_k3: bool) -> tuple[str, ...]:
    """In a user's module, running anything but a plain `def` may have effects of its own."""
    if isinstance(node, Definition):
        is_plain = _decorators(node) <= _WRAPPERS and (is_k3 or not isinstance(node, ast.ClassDef))
        return (node.name,) if is_plain else ()
    return tuple(_bound(node)) if is_k3 and isinstance(node, ast.Assign | ast.AnnAssign) else ()


def _outside_definitions(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, Definition):
            yield node
            yield from _outside_definitions(ast.iter_child_nodes(node))


def _imports(nodes: Iterable[ast.AST], package: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias, path in zip(node.names, _loaded(node, package), strict=False):
            if isinstance(node, ast.Import) and not alias.asname:
                path = path.partition(".")[0]
            found[alias.asname or alias.name.partition(".")[0]].append(path.removesuffix(".*"))
    return dict(found)


def _loaded(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and (package or not node.level):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    return []


def _dotted(nodes: list[ast.AST]) -> Iterator[list[str]]:
    """Each `a.b.c`, whole."""
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and id(node) not in inner:
            path = []
            while isinstance(node, ast.Attribute):
                path.append(node.attr)
                node = node.value
            if isinstance(node, ast.Name):
                yield [node.id, *reversed(path)]


def _names_in(word: str) -> list[str]:
    is_annotation = re.fullmatch(r"[\w.]+((\[|\]+(, | \| )?|, | \| )[\w.]*)*", word[:200])
    return re.findall(r"\w+", word) if is_annotation else []


def is_users(root: Path) -> bool:
    """Whether the modules in this folder are neither installed nor Python's own."""
    installed = root.name in ("site-packages", "dist-packages")
    return not installed and not root.is_relative_to(Path(sys.base_prefix, "lib"))


def _root(top: str) -> Path | None:
    """The folder in which a top-level module or package lies."""
    try:
        spec = None if top == "k3" else importlib.util.find_spec(top)
    except ValueError:  # It was made in memory.
        return None
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).parent
    return Path(spec.origin).parent if spec and spec.has_location and spec.origin else None


def _read(root: Path, name: str) -> _Module | None:
    path = root.joinpath(*name.split("."))
    file = next((p for p in (path / "__init__.py", Path(f"{path}.py")) if p.is_file()), None)
    if file is None:
        return None
    return _parsed(name, file, file.relative_to(root).as_posix(), file.read_bytes())


_parsed = cache(_Module)


@cache
def _read_k3(name: str) -> _Module | None:
    """A process goes on with the k3 that it has loaded, whatever becomes of the files."""
    return _read(K3_ROOT, name)


def _native_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix in _NATIVE]


def _native_digest(path: Path, is_k3: bool) -> str:
    return _k3_digest(path) if is_k3 else file_digest(path)


_k3_digest = cache(file_digest)
