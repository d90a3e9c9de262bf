"""From a recipe's entry to an environment. A module is imported only when it is asked for."""

import copy
import difflib
import pkgutil
from functools import lru_cache

from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EnvConfig
from k3.envs.env import Env

BUILT_IN = {
    "arithmetic": "k3.envs.arithmetic:Arithmetic",
    "digits": "k3.envs.digits:Digits",
    "ledger": "k3.envs.ledger:Ledger",
    "assistant": "k3.envs.assistant.env:Assistant",
    "linear-function": "k3.envs.coding:LinearFunction",
}


def env_class(name: str) -> type[Env]:
    if name not in BUILT_IN and ":" not in name:
        nearest = difflib.get_close_matches(name, BUILT_IN, n=1, cutoff=0)[0]
        raise ValueError(f"unknown environment {name!r}; did you mean {nearest!r}?")
    found = pkgutil.resolve_name(BUILT_IN.get(name, name))
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise TypeError(f"{name} is not a subclass of k3.envs.Env")
    return found


def build(config: EnvConfig, sandbox: SandboxConfig | None = None) -> Env:
    """An instance for one episode."""
    env = copy.copy(_prototype(config.model_dump_json()))
    if sandbox:
        env.sandbox_config = sandbox
    return env


@lru_cache(maxsize=64)
def _prototype(entry: str) -> Env:
    config = EnvConfig.model_validate_json(entry)
    cls, arguments = env_class(config.name), dict(config.options)
    if config.level > cls.levels:
        raise ValueError(f"level must be at most {cls.levels} for {config.name}")
    if cls.levels > 1:
        arguments["level"] = config.level
    return cls(**arguments)
