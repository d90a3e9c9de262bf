"""The domains and efforts of post-training, and their environments."""

from typing import Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from k3.config.harness import HarnessConfig
from k3.config.inputs import Files, Options, PlugIn
from k3.config.section import Section

Domain = Literal["general", "agent", "coding"]
Effort = Literal["low", "high", "max"]
DOMAINS: tuple[Domain, ...] = get_args(Domain)
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class EnvConfig(Section):
    name: PlugIn
    """A built-in environment, or `package.module:Class`."""
    weight: PositiveFloat = 1.0
    """Its share of the domain's problems."""
    level: PositiveInt = 1
    """How hard its problems are; 1 is the easiest."""
    file: Files | None = None
    """Problems to draw from, in place of generated ones."""
    options: Options = {}
    """Arguments of the environment's class."""
    harness: tuple[HarnessConfig, ...] = ()
    """Assemblies to put around it, of which each problem gets one."""


class DomainConfig(Section):
    envs: tuple[EnvConfig, ...] = Field(min_length=1)
    """The domain's environments."""
    max_tokens: PositiveInt = 256
    """Most tokens that the model may write in an episode."""


class TasksConfig(Section):
    general: DomainConfig
    """Reasoning, knowledge and vision; thinking counts against the budget."""
    agent: DomainConfig
    """Work with tools; all output counts against the budget."""
    coding: DomainConfig
    """Programs; all output counts against the budget."""

    def of(self, domain: Domain) -> DomainConfig:
        config: DomainConfig = getattr(self, domain)
        return config
