"""Reads a recipe or a site: its `extends` chain, then `--set`, then the checks."""

import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from k3.config.document import Node, Origin, parse, read
from k3.config.inputs import anchor_files
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.config.validate import suggest, validate

BUILT_IN = Path(__file__).parents[1] / "configs"
DEFAULT_SITE = "local"


def load_recipe(
    name_or_path: str | Path, sets: Iterable[str] = (), *, files_must_exist: bool = True
) -> Recipe:
    return recipe_of(layers(str(name_or_path), "recipe", sets), files_must_exist=files_must_exist)


def recipe_of(root: Node, *, files_must_exist: bool = True) -> Recipe:
    anchor_files(root, validate(root, Recipe), must_exist=files_must_exist)
    return validate(root, Recipe)


def load_site(name_or_path: str | Path | None = None) -> Site:
    """Without an argument, the site that `K3_SITE` names, or else `local`."""
    root = layers(str(name_or_path or os.environ.get("K3_SITE") or DEFAULT_SITE), "site", ())
    store = root.find(("store",))
    if store and store.value and isinstance(store.value, str) and "://" not in store.value:
        store.value = str(_relative_to_its_file(store.value, store.origin))
    return validate(root, Site)


def _relative_to_its_file(path: str, origin: Origin) -> Path:
    return (origin.folder / Path(path).expanduser()).resolve()


def layers(name: str, kind: str, sets: Iterable[str]) -> Node:
    origin = Origin(f"the {kind}", Path(), layer=0)
    # A cluster cannot see the launcher's files, so the content may stand in place of a path.
    if "\n" in name or name.startswith("{"):
        root = extended(parse(name, Origin(f"<{kind}>", Path(), 0, line=1)), kind, ())
    else:
        path = _locate(name, kind, origin)
        root = extended(read(path, layer=0), kind, (path.resolve(),))
    for layer, assignment in enumerate(sets, start=1):
        _assign(root, assignment, Origin(f"--set {assignment}", Path(), layer))
    return root


def _locate(name: str, kind: str, origin: Origin) -> Path:
    built_in = {path.stem: path.resolve() for path in (BUILT_IN / f"{kind}s").glob("*.yaml")}
    if name in built_in:
        return built_in[name]
    path = origin.folder / Path(name).expanduser()
    for candidate in (path, Path(f"{path}.yaml")):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    if path.suffix in (".yaml", ".yml") or os.sep in name:
        raise origin.error(f"there is no file {path}")
    raise origin.error(
        f"`{name}` is no file and no built-in {kind}; {suggest(name, sorted(built_in))}"
    )


def extended(root: Node, kind: str, chain: tuple[Path, ...]) -> Node:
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
    longer = (*chain, path.resolve())
    if path.resolve() in chain:
        raise extends.origin.error(
            f"`extends` makes a cycle: {' -> '.join(p.name for p in longer)}"
        )
    base = extended(read(path, root.origin.layer - 1), kind, longer)
    base.override(root)
    return base


def _assign(root: Node, assignment: str, origin: Origin) -> None:
    key, _, text = assignment.partition("=")
    steps = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not all(steps) or not text.strip():
        raise origin.error("expected KEY=VALUE, such as sft.optimizer.lr=3e-4")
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
                    f"the recipe has no `{step}` in `{parent}`; set `{parent}` whole"
                )
            child = node.value[step] = Node(None, origin)
        node = child
    node.override(parse(text, origin))
