"""Completes a recipe as it was written: its short forms, what `null` drops, and its defaults.

This works on the document, since only that knows what the author wrote and what `extends` brought.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from k3.config.document import Node, Origin
from k3.config.evaluate import BASE_DEFAULTS
from k3.config.recipe import QuantizeConfig
from k3.config.rl import RLConfig
from k3.config.section import suggest

STAGES = (
    "qat",
    "sft",
    "dpo",
    "budgets",
    "rl",
    "distill",
    "quantize",
    "draft",
    "evaluate",
    "release",
)


def _adamw(lr: float, *, decays: bool) -> JsonValue:
    """A constant rate lets a stage go on when its `steps` are raised."""
    schedule = {"warmup": 0.03} if decays else {"warmup": 0, "final_lr": 1}
    return {"name": "adamw", "lr": lr, "weight_decay": 0, **schedule}


WITH_BASE: dict[str, dict[str, JsonValue]] = {
    "qat": {"activations": False},
    "sft": {"optimizer": _adamw(5e-5, decays=True)},
    "dpo": {"optimizer": _adamw(1e-5, decays=True)},
    "judge.reward_model": {"optimizer": _adamw(2e-5, decays=True)},
    "budgets": {"problems": 256},
    "rl": {"steps": 100, "optimizer": _adamw(3e-5, decays=False)},
    "distill": {"steps": 50, "problems": 16, "optimizer": _adamw(3e-5, decays=False)},
    "quantize": QuantizeConfig().model_dump(include={"replay", "optimizer"}),
    "draft": {
        "steps": 400,
        "episodes": 512,
        "batch_episodes": 4,
        "unroll": 3,
        "temperature": 0.7,
        "validation_problems": 16,
        "optimizer": _adamw(1e-3, decays=True),
    },
    "evaluate": BASE_DEFAULTS,
}
"""What each section that is asked for takes by default, for a model that was trained elsewhere."""
LORA_FACTOR = 10
"""Adapters start at zero, and learn best at about ten times the rate of whole weights."""


def complete(root: Node) -> None:
    for key in STAGES:
        if (node := root.find([key])) and isinstance(node.value, bool):
            node.value = {} if node.value else None
    _drop_dependents(root)
    _check_domains(root)
    if _has(root, "base"):
        _spell_out_base(root)
        _default_for_base(root)
    elif _has(root, "rl") and not root.find(["distill"]) and _specialists(root) > 1:
        raise root.origin.error("`distill` is missing; with null the specialists are averaged")
    fill(root, {"name": _name(root)})


def _drop_dependents(root: Node) -> None:
    """`null` takes along what an earlier layer wrote for the thing that it drops."""
    for domain, node in list(_children(root, "tasks").items()):
        if node.value is None:
            del _children(root, "tasks")[domain]
            _drop(_children(root, "rl"), domain, before=node.origin.layer + 1)
            _drop(_children(root, "sft", "conversations"), domain, before=node.origin.layer + 1)
    for key, node in list(_children(root, "distill", "problems").items()):
        if node.value is None:
            del _children(root, "distill", "problems")[key]
    top = _children(root)
    if "base" in top and top["base"].value is not None:
        for key in ("model", "pretrain", "chat"):
            _drop(top, key, before=top["base"].origin.layer)
        for key in _children(root, "data").keys() - {"evaluation_sets"}:
            _drop(_children(root, "data"), key, before=top["base"].origin.layer)
    if "budgets" in top and top["budgets"].value is None:
        for section in _ladders(root):
            _drop(_children(section), "budget", before=top["budgets"].origin.layer)
    changed = max((_layer(top[key]) for key in ("rl", "tasks") if key in top), default=0)
    if "rl" in top and top["rl"].value is None:
        _drop(top, "budgets", before=top["rl"].origin.layer)
    if _specialists(root) < 2:
        _drop(top, "distill", before=changed)


def _check_domains(root: Node) -> None:
    domains, own = _children(root, "tasks"), RLConfig.model_fields
    for domain, node in domains.items():
        if domain in own:
            raise node.origin.error(f"a domain may not be named `{domain}`, which is a key of `rl`")
    for place, known in (("rl", [*own, *domains]), ("sft.conversations", [*domains])):
        for key, node in _children(root, *place.split(".")).items():
            if key not in known:
                raise node.origin.error(f"unknown key `{place}.{key}`; {suggest(key, known)}")


def _spell_out_base(root: Node) -> None:
    node = _children(root)["base"]
    if isinstance(text := node.value, str):
        is_path = "://" in text or text.startswith((".", "/", "~"))
        key = "path" if text and (is_path or node.origin.path(text).exists()) else "name"
        node.value = {key: Node(text, node.origin)}


def _default_for_base(root: Node) -> None:
    implied: dict[str, JsonValue] = {"qat": None, "quantize": None, "evaluate": {}}
    if _has(root, "sft", "qat") and _children(root, "sft")["qat"].value:
        implied["qat"] = {}
    if any(_has(section, "budget") for section in _ladders(root)):
        implied["budgets"] = {}
    if _specialists(root) > 1:
        implied["distill"] = {}
    fill(root, implied, deep=False)
    for place, defaults in WITH_BASE.items():
        if section := root.find(place.split(".")):
            given = _has(section, "optimizer", "lr")
            fill(section, defaults)
            rate = section.find(["optimizer", "lr"])
            if _has(section, "lora") and not given and rate and isinstance(rate.value, float):
                rate.value = round(rate.value * LORA_FACTOR, 9)


def _name(root: Node) -> str:
    """After the recipe's file, or else after its base."""
    file = Path(root.origin.name)
    base = _children(root, "base")
    source = next((str(base[key].value) for key in ("name", "path") if key in base), "")
    name = file.stem if root.origin.url or file.is_file() else Path(source).name
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-") or "recipe"


def _specialists(root: Node) -> int:
    if not _has(root, "rl"):
        return 0
    return sum(
        sum(_has(root, "rl", domain, effort) for effort in ("low", "high", "max")) or 1
        for domain in _children(root, "tasks")
        if _has(root, "rl", domain) or not root.find(["rl", domain])
    )


def _ladders(root: Node) -> Iterator[Node]:
    """Each domain's section of `rl`, and those of its efforts."""
    for domain, node in _children(root, "rl").items():
        if domain not in RLConfig.model_fields:
            yield from (node, *_children(node).values())


def _children(node: Node, *path: str) -> dict[str, Node]:
    """Empty where there is no mapping, which validation then has words for."""
    found = node.find(path)
    return found.value if found and isinstance(found.value, dict) else {}


def _has(node: Node, *path: str) -> bool:
    found = node.find(path)
    return found is not None and found.value is not None


def _layer(node: Node) -> int:
    """The last layer that wrote anything within it."""
    return max([node.origin.layer, *map(_layer, _children(node).values())])


def _drop(section: dict[str, Node], key: str, before: int) -> None:
    if key in section and _layer(section[key]) < before:
        del section[key]


def fill(node: Node, defaults: dict[str, JsonValue], *, deep: bool = True) -> None:
    if not isinstance(node.value, dict):
        return
    for key, value in defaults.items():
        if key not in node.value:
            # An error in a default is shown at its section, and never blamed before a written key.
            node.value[key] = _node(value, replace(node.origin, layer=node.origin.layer - 1))
        elif deep and isinstance(value, dict):
            fill(node.value[key], value)


def _node(value: JsonValue, origin: Origin) -> Node:
    if isinstance(value, dict):
        return Node({key: _node(part, origin) for key, part in value.items()}, origin)
    if isinstance(value, list):
        return Node([_node(part, origin) for part in value], origin)
    return Node(value, origin)
