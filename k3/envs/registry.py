"""From a recipe's entry to an environment. A module is imported only when it is asked for."""

import copy
import difflib
import json
import pkgutil
import threading
from functools import lru_cache
from pathlib import Path

from pydantic import JsonValue

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EnvConfig
from k3.envs.env import Env

BUILT_IN = {
    "arithmetic": "k3.envs.arithmetic:Arithmetic",
    "digits": "k3.envs.digits:Digits",
    "mathematics": "k3.envs.mathematics.env:Mathematics",
    "knowledge": "k3.envs.knowledge:Knowledge",
    "search": "k3.envs.search:Search",
    "pictures": "k3.envs.pictures:Pictures",
    "needle": "k3.envs.needle:Needle",
    "ledger": "k3.envs.ledger:Ledger",
    "assistant": "k3.envs.assistant.env:Assistant",
    "research": "k3.envs.research:Research",
    "writing": "k3.envs.writing:Writing",
    "autonomous": "k3.envs.autonomous.env:Autonomous",
    "linear-function": "k3.envs.coding.linear:LinearFunction",
    "functions": "k3.envs.coding.functions:Functions",
    "repair": "k3.envs.coding.repair:Repair",
    "kernel": "k3.envs.coding.kernel.env:Kernel",
    "web-page": "k3.envs.coding.web.env:WebPage",
}

_BUILDING = threading.RLock()


def env_class(name: str) -> type[Env]:
    if name not in BUILT_IN and ":" not in name:
        nearest = difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0)[0]
        raise ValueError(f"unknown environment {name!r}; did you mean {nearest!r}?")
    found = pkgutil.resolve_name(BUILT_IN.get(name, name))
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise TypeError(f"{name} is not a subclass of k3.envs.Env")
    return found


def arguments(config: EnvConfig) -> dict[str, JsonValue]:
    """Of the environment's class."""
    levels, given = env_class(config.name).levels, dict(config.options)
    if config.level > levels:
        raise ValueError(f"level must be at most {levels} for {config.name}")
    if levels > 1 and "level" in given:
        raise ValueError("level is a key of its own, beside name and options")
    if config.file and config.level > 1:
        raise ValueError("a file's problems have no levels")
    return (
        given
        | ({"level": config.level} if levels > 1 else {})
        | ({"file": config.file} if config.file else {})
    )


def build(config: EnvConfig, sandbox: SandboxConfig | None = None) -> Env:
    """An instance for one episode."""
    local = config.file and Path(config.file).exists()
    edited = Path(str(config.file)).stat().st_mtime_ns if local else 0
    entry = json.dumps(arguments(config))
    with _BUILDING:
        env = copy.copy(_prototype(env_class(config.name), entry, edited))
    if sandbox:
        env.sandbox_config = sandbox
    if config.harness:
        from k3.envs.harness.env import Harnessed

        return Harnessed(env, config.harness)
    return env


@lru_cache(maxsize=64)
def _prototype(cls: type[Env], entry: str, edited: int) -> Env:
    return cls(**json.loads(entry))
