"""Reads a recipe or a site: its `extends` chain, then `--set`, then the checks."""

import json
import os
import pkgutil
import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from difflib import get_close_matches
from importlib.util import decode_source
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import JsonValue, ValidationError
from pydantic_core import ErrorDetails

from k3.config.defaults import complete, fill
from k3.config.document import NESTING, Node, Origin, opened, parse, read
from k3.config.inputs import Mark, anchor_files, marked
from k3.config.modules import reference_to, unpack, use_folder
from k3.config.recipe import Recipe
from k3.config.section import Section, named_sections
from k3.config.section import suggest as suggest
from k3.config.site import Site
from k3.errors import UserError

S = TypeVar("S", bound=Section)
KeyPath = Sequence[str | int]

_NOT_A_KEY = re.compile(r"constrained-\w+|.*\[.*\]")
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}


def validate(root: Node, section: type[S]) -> S:
    try:
        # Strict JSON mode takes a list for a tuple and 1 for 1.0, but not true for 1 or "1" for 1.
        return section.model_validate_json(json.dumps(root.plain()), strict=True)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing; the misspelling is the cause.
        # Of the alternatives of a union, the one that got furthest is the one that was meant.
        faults = [fault for fault in error.errors() if not _other_alternative(fault, error)]
        fault = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
        raise _explain(fault, root, section) from error


def _location(fault: ErrorDetails) -> list[str | int]:
    """Without the steps by which pydantic names a mapping's key or a union's alternative."""
    return [step for step in fault["loc"] if not _NOT_A_KEY.fullmatch(str(step))]


def _other_alternative(fault: ErrorDetails, error: ValidationError) -> bool:
    own = _location(fault)
    deeper = (_location(other)[:-1] for other in error.errors())
    return len(own) < len(fault["loc"]) and own in deeper


def _explain(fault: ErrorDetails, root: Node, section: type[Section]) -> UserError:
    location = _location(fault)
    written = (root.find(location[:end]) for end in range(len(location), 0, -1))
    node = next(filter(None, written), root)
    key, kind = _dotted(location), fault["type"]
    if kind == "extra_forbidden":
        known = _annotation(section, location[:-1]).model_fields
        return node.origin.error(f"unknown key `{key}`; {suggest(str(location[-1]), known)}")
    if kind == "missing" and isinstance(location[-1], int):
        items = len(get_args(_annotation(section, location[:-1])))
        return node.origin.error(f"`{_dotted(location[:-1])}` must be a list of {items} items")
    if kind == "missing":
        return node.origin.error(f"`{key}` is missing")
    if kind == "value_error":
        cause = str(fault["ctx"]["error"])
        # A rule over several keys points at the one among them that was overridden last.
        named = filter(None, (node.find(word.split(".")) for word in re.findall(r"[\w.]+", cause)))
        culprit = max(named, key=lambda candidate: candidate.origin.layer, default=node)
        return culprit.origin.error(f"in `{key}`, {cause}" if key else cause)
    if "[key]" in fault["loc"]:
        return node.origin.error(f"unknown key `{key}`; choose from {fault['ctx']['expected']}")
    # Pydantic's own messages read "Input should ...", "Tuple should ..." and so on.
    rule = f"should be {_EXPECTED[kind]}" if kind in _EXPECTED else fault["msg"].split(" ", 1)[1]
    if kind in ("too_long", "too_short"):
        return node.origin.error(f"`{key}` {rule.replace(' after validation', '')}")
    return node.origin.error(f"`{key}` {rule}, not {_describe(node)}")


def _dotted(location: KeyPath) -> str:
    return ".".join(map(str, location))


def _describe(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "a mapping" if isinstance(node.value, dict) else "a list"
    shown = json.dumps(node.value, ensure_ascii=False)
    shown = shown if len(shown) <= 80 else f"{shown[:80]}…"
    return f"the text {shown}" if isinstance(node.value, str) else shown


def _annotation(section: type[Section], location: KeyPath) -> Any:
    kind: Any = section
    for step in location:
        if isinstance(step, int):
            kind = get_args(kind)[0]
        elif get_origin(kind) is dict:
            kind = get_args(kind)[1]
        else:
            field = kind.model_fields.get(step)
            kind = named_sections(kind) if field is None or step == "root" else field.annotation
        if get_origin(kind) in (Union, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
    return kind


BUILT_IN = Path(__file__).parents[1] / "configs"
DEFAULT_SITE = "local"
SITE_KEY = "site."


def load_recipe(
    name_or_path: str | Path, sets: Iterable[str] = (), *, files_must_exist: bool = True
) -> Recipe:
    return recipe_of(layers(str(name_or_path), "recipe", sets), files_must_exist=files_must_exist)


def recipe_of(root: Node, *, files_must_exist: bool = True) -> Recipe:
    complete(root)
    modules: dict[str, str] = {}
    _carry_notebook(root, modules)
    fill(root, {"modules": dict(modules)} if modules else {})
    recipe = validate(root, Recipe)
    anchor_files(root, recipe, must_exist=files_must_exist)
    for location, mark, reference in marked(recipe):
        if mark is Mark.PLUG_IN and (node := root.find(location)):
            if url := node.origin.url:
                fill(root, {"modules": _modules_beside(url, node.origin, reference)})
            else:
                use_folder(node.origin.folder, [reference])
    recipe = validate(root, Recipe)
    unpack(recipe.modules)
    return recipe


def _modules_beside(url: str, origin: Origin, reference: str) -> JsonValue:
    """If the module lies in the folder at this URL: it or its package, and its neighbours."""
    if (top := re.split("[.:]", reference)[0]) == "k3":
        return {}
    with opened(url, origin) as (files, folder):
        paths = [*files.glob(f"{folder}/*.py"), *files.glob(f"{folder}/{top}/**/*.py")]
        names = [path.removeprefix(f"{folder}/") for path in paths]
        if not any(name.startswith((f"{top}.", f"{top}/")) for name in names):
            return {}
        return {name: decode_source(files.cat_file(f"{folder}/{name}")) for name in names}


def _carry_notebook(node: Node, modules: dict[str, str]) -> None:
    """No other process can import `__main__`, and no file may hold its code."""
    if isinstance(node.value, dict | list):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            _carry_notebook(child, modules)
    elif isinstance(node.value, str) and re.fullmatch(r"__main__:[\w.]+", node.value):
        try:
            node.value = reference_to(pkgutil.resolve_name(node.value), modules)
        except AttributeError as error:
            raise node.origin.error(f"cannot import {node.value}: {error}") from None


def load_site(name_or_path: str | Path | None = None, sets: Iterable[str] = ()) -> Site:
    """Without an argument, the site that `K3_SITE` names, or else `local`."""
    root = layers(str(name_or_path or os.environ.get("K3_SITE") or DEFAULT_SITE), "site", sets)
    store = root.find(("store",))
    if store and store.value and isinstance(store.value, str) and "://" not in store.value:
        url = store.origin.remote(store.value)
        store.value = url or str(store.origin.path(store.value).resolve())
    site = validate(root, Site)
    for entry in site.stages:
        _validate_overrides(root, site.entries(entry))
    return site


def _validate_overrides(root: Node, entries: Sequence[str]) -> None:
    """As a site with these entries of `stages` in its `compute`, so a mistake names its line."""
    own = deepcopy(root)
    for entry in entries:
        overrides = own.find(("stages", entry))
        assert overrides
        own.override(Node({"compute": deepcopy(overrides)}, overrides.origin))
    try:
        validate(own, Site)
    except UserError as error:
        raise UserError(f"{error} (with `stages.{entries[-1]}` applied)") from error


def split_sets(site: str, sets: Sequence[str]) -> tuple[str, list[str]]:
    """The site with the overrides that start with `site.`, and those that are left."""
    if own := [line for line in sets if line.startswith(SITE_KEY)]:
        site = load_site(site, own).model_dump_json(exclude_defaults=True)
    return site, [line for line in sets if line not in own]


def layers(name: str, kind: str, sets: Iterable[str]) -> Node:
    origin = Origin(f"the {kind}", Path(), layer=0)
    # A cluster cannot see the launcher's files, so the content may stand in place of a path.
    if "\n" in name or name.startswith("{"):
        root = extended(parse(name, Origin(f"<{kind}>", Path(), 0, line=1)), kind, ())
    else:
        place = _locate(name, kind, origin)
        root = extended(read(place, layer=0), kind, (_resolved(place),))
    for layer, assignment in enumerate(sets, start=1):
        within = assignment.removeprefix(SITE_KEY) if kind == "site" else assignment
        _assign(root, within, kind, Origin(f"--set {assignment}", Path(), layer))
    return root


def _locate(name: str, kind: str, origin: Origin) -> Path | str:
    built_in = {path.stem: path.resolve() for path in (BUILT_IN / f"{kind}s").glob("*.yaml")}
    if name in built_in:
        return built_in[name]
    if re.match(r"\w+: ", name):
        raise origin.error("YAML on one line needs braces, as in {extends: a, seed: 1}")
    if url := origin.remote(name):
        return url if url == name or url.endswith((".yaml", ".yml")) else f"{url}.yaml"
    path = origin.path(name)
    for candidate in (path, origin.path(f"{name}.yaml")):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    if path.suffix in (".yaml", ".yml") or os.sep in name:
        raise origin.error(f"there is no file {path}")
    raise origin.error(
        f"`{name}` is no file and no built-in {kind}; {suggest(name, sorted(built_in))}"
    )


def _resolved(place: Path | str) -> Path | str:
    return place.resolve() if isinstance(place, Path) else place.partition("?")[0]


def extended(root: Node, kind: str, chain: tuple[Path | str, ...]) -> Node:
    if not isinstance(root.value, dict):
        raise root.origin.error(f"a {kind} must be a mapping of keys to values")
    extends = root.value.pop("extends", None)
    if extends is None:
        for key, child in root.value.items():
            if get_close_matches(key.lower(), ["extends"], cutoff=0.8):
                raise child.origin.error(f"unknown key `{key}`; did you mean `extends`?")
        return root
    if not isinstance(extends.value, str):
        raise extends.origin.error(f"`extends` should be the name or path of one {kind}")
    path = _locate(extends.value, kind, extends.origin)
    longer = (*chain, _resolved(path))
    if longer[-1] in chain:
        raise extends.origin.error(
            f"`extends` makes a cycle: {' -> '.join(Path(p).name for p in longer)}"
        )
    if len(longer) > NESTING:
        raise extends.origin.error(f"`extends` makes a chain over the limit of {NESTING} files")
    base = extended(read(path, root.origin.layer - 1), kind, longer)
    # A target speaks of one recipe's model, and says nothing of another's.
    if (evaluate := base.find(["evaluate"])) and isinstance(evaluate.value, dict):
        evaluate.value.pop("targets", None)
    base.override(root)
    return base


def _assign(root: Node, assignment: str, kind: str, origin: Origin) -> None:
    key, _, text = assignment.partition("=")
    steps = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not all(steps) or not text.strip():
        raise origin.error("expected KEY=VALUE, such as sft.optimizer.lr=3e-4")
    if len(steps) > NESTING:
        raise origin.error(f"nested over the limit of {NESTING} levels")
    node = root
    for depth, step in enumerate(steps):
        child = node.find([step])
        if child is None:
            parent = ".".join(steps[:depth])
            if isinstance(node.value, list):
                raise origin.error(f"`{parent}` has items 0 to {len(node.value) - 1}, not `{step}`")
            if node.value is None and not step.isdecimal():
                node.value = {}
            if not isinstance(node.value, dict):
                raise origin.error(
                    f"the {kind} has no `{step}` in `{parent}`; set `{parent}` whole"
                )
            child = node.value[step] = Node(None, origin)
        node = child
    node.override(parse(text, origin))
