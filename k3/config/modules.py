"""Puts a recipe's own Python within reach: modules beside it, and what a notebook defines."""

import base64
import hashlib
import importlib.util
import io
import json
import os
import pickle
import pkgutil
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from k3.config.site import home
from k3.errors import UserError

_STARTED = time.time()
_read_at: dict[str, float] = {}
"""When each of a user's files was last known to be as its loaded module has it."""


def _stays_inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or not name:
        raise ValueError(f"`{name}` is no path within a folder, such as rewards.py")
    return name


ModulePath = Annotated[str, AfterValidator(_stays_inside)]


def use_folder(folder: Path, references: Iterable[str]) -> None:
    """If it holds a module that is referred to, it comes first, here and in child processes."""
    importlib.invalidate_caches()
    place, tops = str(folder.resolve()), {re.split("[.:]", name)[0] for name in references}
    specs = (PathFinder.find_spec(top, [place]) for top in tops - {"k3"})
    # A folder of data that shares an installed library's name is no package.
    found = [s for s in specs if s and (s.origin or any(Path(place, s.name).rglob("*.py")))]
    if not found:
        return
    for spec in found:
        if (loaded := sys.modules.get(spec.name)) and not _lies_in(loaded, place):
            if spec.name in sys.stdlib_module_names or "-packages" in _file(loaded):
                raise UserError(f"{spec.origin} has the name of a library in use; rename it")
            # Another recipe's module of that name, and its neighbours.
            _forget(_file(loaded).rpartition(os.sep + spec.name)[0])
    sys.path[:] = [place, *(entry for entry in sys.path if entry != place)]
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([place, *others]))


def unpack(modules: Mapping[str, str]) -> None:
    """Makes importable the files that travelled with a recipe."""
    if not modules:
        return
    name = hashlib.sha256(json.dumps(modules, sort_keys=True).encode()).hexdigest()[:16]
    folder = home() / "modules" / name
    for path, text in modules.items():
        if not (file := folder / path).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # Several ranks may unpack at once.
            with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
                partial.write(text.encode())
            Path(partial.name).replace(file)
    use_folder(folder, (path.replace("/", ".") for path in modules))


def reload_edited(files: Iterable[Path]) -> None:
    """In a notebook, a module that was imported before an edit would run under the new key."""
    names = {str(file.resolve()) for file in files}
    if any(Path(name).stat().st_mtime > _read_at.get(name, _STARTED) for name in names):
        for name, module in list(sys.modules.items()):
            if name != "__main__" and _file(module) and str(Path(_file(module)).resolve()) in names:
                del sys.modules[name]
        for name in names:
            # Bytecode is matched to its source by the size and by whole seconds.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(name)).unlink()
    _read_at.update(dict.fromkeys(names, time.time()))


def _file(module: ModuleType) -> str:
    own = getattr(module, "__dict__", {})
    return str(own.get("__file__") or next(iter(own.get("__path__", ())), ""))


def _lies_in(module: ModuleType, folder: str) -> bool:
    """As a top-level module or package of that folder."""
    top = Path(folder, module.__name__.partition(".")[0])
    file = Path(_file(module)).resolve()
    return bool(_file(module)) and (file.with_suffix("") == top or file.is_relative_to(top))


def _forget(folder: str) -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in ("k3", "__main__") and _lies_in(module, folder):
            del sys.modules[name]


# A function or a class that no file holds gets a module of its own, which carries it pickled.

_live: dict[str, object] = {}


def reference_to(value: Any, modules: dict[str, str]) -> str:
    """`package.module:name` for a function or a class. Adds to `modules` what no file holds."""
    home_module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if home_module != "__main__" and _file(sys.modules.get(home_module or "", sys)):
        with suppress(ImportError, AttributeError, ValueError):
            if "._" not in f".{name}" and pkgutil.resolve_name(f"{home_module}:{name}") is value:
                return f"{home_module}:{name}"
    name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__)).strip("_")
    name = "function" if name in ("lambda", "") else name
    start, fingerprint = _carrier(value)
    # Two lambdas, or two closures of one function, share a name.
    while fingerprint not in modules.get(f"notebook_{name}.py", fingerprint):
        name += "_"
    modules[f"notebook_{name}.py"] = f"{start}{name} = restore({fingerprint!r}, __name__)\n"
    sys.modules.pop(f"notebook_{name}", None)
    return f"notebook_{name}:{name}"


def restore(fingerprint: str, module: str) -> object:
    """In the notebook's own process, the very object; in any other, a copy."""
    if fingerprint in _live:
        return _live[fingerprint]
    if not (pickled := sys.modules[module].__doc__):
        raise UserError(
            f"{module.removeprefix('notebook_')} uses something that cannot be sent to another "
            "process, such as a lock or a connection; define it in a module"
        )
    return pickle.loads(base64.b64decode(pickled))


def _carrier(value: object) -> tuple[str, str]:
    """The start of the module, and a hash of the value's code and of all that it refers to.

    The pickle holds line numbers, so it is the module's docstring, which keys leave out.
    """
    import cloudpickle

    imports: set[str] = set()

    class Hasher(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: object) -> Any:
            if isinstance(part, CodeType):
                own = part.co_code, part.co_consts, part.co_names, part.co_exceptiontable
                return str, ((*own, part.co_varnames, part.co_argcount, part.co_flags),)
            if isinstance(part, ModuleType):
                imports.add(part.__name__)
            elif isinstance(part, FunctionType | type):
                imports.add(part.__module__)
            return super().reducer_override(part)

    try:
        Hasher(stream := io.BytesIO()).dump(value)
        fingerprint = hashlib.sha256(stream.getvalue()).hexdigest()
        pickled = base64.b64encode(cloudpickle.dumps(value)).decode()
    except (pickle.PicklingError, TypeError):
        # What cannot be told apart is never cached.
        fingerprint, pickled = uuid.uuid4().hex, ""
    _live[fingerprint] = value
    # Naming the modules that it uses brings a user's own into the key.
    used = sorted(name for name in imports - {"__main__"} if _file(sys.modules.get(name, sys)))
    lines = [f'"{pickled}"', "from k3.config.modules import restore"]
    lines += (f"import {name}; {name}" for name in used)
    return "\n".join([*lines, ""]), fingerprint
