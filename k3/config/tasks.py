"""The domains and efforts of post-training, their environments and harnesses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    RootModel,
    field_validator,
    model_validator,
)

from k3.config.client import LanguageModelConfig
from k3.config.data import Columns
from k3.config.inputs import UNKEYED, Files, ImportPath, Options, PlugIn
from k3.config.section import Section


class McpConfig(Section):
    command: tuple[str, ...] = ()
    """A program that speaks MCP on its standard streams, and its arguments."""
    folder: Files | None = None
    """Where the command runs. Its content is part of the key."""
    variables: Annotated[tuple[str, ...], UNKEYED] = ()
    """Environment variables that the command may see, beside PATH, HOME and the like."""
    url: str | None = Field(None, pattern=r"^https?://[^/]")
    """A server that speaks streamable HTTP, in place of `command`."""
    timeout_seconds: Annotated[PositiveFloat, UNKEYED] = 120.0
    """For one call."""

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command or url")
        return self


class ContextConfig(Section):
    strategy: Literal["drop", "summarize"] = "drop"
    """`drop` removes old tool results and thinking; `summarize` asks the model for a summary."""
    characters: PositiveInt = 32_000
    """How much the history may grow before it is cut again."""
    keep: PositiveInt = 2
    """The latest turns, which `drop` leaves whole."""


class SubAgentsConfig(Section):
    model: LanguageModelConfig | None = None
    """A frozen model that plays them; with null the policy does, and is trained on it."""
    turns: PositiveInt = 20
    """Most turns of one sub-agent."""


class HarnessConfig(Section):
    system: str = ""
    """Put before the environment's own system prompt."""
    tools: tuple[PlugIn, ...] = ()
    """Python functions, each as `package.module:function`."""
    mcp: tuple[McpConfig, ...] = ()
    """MCP servers, all of whose tools are offered."""
    skills: Files | None = None
    """Markdown files, each listed by its description and read when the model asks."""
    memory: bool = False
    """Gives the model notes that outlast every cut of the history."""
    context: ContextConfig | None = None
    """How a long history is cut; null never cuts it."""
    sub_agents: SubAgentsConfig | None = None
    """Lets the model hand a task to an agent with a context of its own."""
    turns: PositiveInt = 500
    """Most turns of an episode, those of sub-agents included."""


def _is_a_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", name):
        raise ValueError(
            "a domain's name must start with a letter, and hold at most 40 letters, digits, - and _"
        )
    return name


Domain = Annotated[str, AfterValidator(_is_a_name)]
"""It becomes part of the names of stages, folders and Flyte nodes."""
Effort = Literal["low", "high", "max"]
DOMAINS = ("general", "agent", "coding")
"""K3's own. A recipe's are the keys of its `tasks`."""
EFFORTS: tuple[Effort, ...] = get_args(Effort)
TIMEOUT_SECONDS = 180.0


class EnvConfig(Section):
    name: PlugIn
    """A built-in environment, or `package.module:Class`."""
    weight: PositiveFloat = 1.0
    """Its share of the domain's problems."""
    level: PositiveInt = 1
    """How hard its problems are; 1 is the easiest."""
    file: Files | None = None
    """Problems to draw from, in place of generated ones."""
    columns: Columns = {}
    """Names of the file's columns, each with its role."""
    options: Options = {}
    """Arguments of the environment's class."""
    harness: tuple[HarnessConfig, ...] = ()
    """Assemblies to put around it, of which each problem gets one."""


class DomainConfig(Section):
    envs: tuple[EnvConfig, ...] = ()
    """The domain's environments."""
    prompts: Files | None = None
    """In place of `envs`: prompts as text or messages, whose other columns reach `rewards`."""
    columns: Columns = {}
    """Names of the columns of `prompts`, each with its role."""
    rewards: tuple[ImportPath, ...] = ()
    """Reward functions in TRL's form, each as `package.module:function`."""
    reward_weights: tuple[float, ...] | None = None
    """One for each reward function; null weighs each 1."""
    max_tokens: PositiveInt = 256
    """Most tokens that the model may write in an episode."""
    budget_counts: Literal["thinking", "output"] | None = None
    """What counts against an effort's budget; null means thinking in `general`, and else output."""
    timeout_seconds: Annotated[PositiveFloat, UNKEYED] = TIMEOUT_SECONDS
    """For one call of your own environment or reward function. Past it, the run ends."""

    @model_validator(mode="after")
    def _has_one_kind_of_source(self) -> Self:
        if self.envs and self.prompts:
            raise ValueError("give envs or prompts, not both; `envs: []` drops inherited ones")
        if not (self.envs or self.prompts):
            raise ValueError("give envs, or prompts with rewards")
        if self.prompts and not self.rewards:
            raise ValueError("prompts needs rewards, a list such as ['my_rewards:polite']")
        if self.envs and (self.rewards or self.columns):
            raise ValueError("rewards and columns go with prompts; an environment has its own")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
            count = f"{len(self.reward_weights)} weights for {len(self.rewards)} rewards"
            raise ValueError(f"reward_weights has {count}")
        return self


class TasksConfig(RootModel[dict[Domain, DomainConfig]], Mapping[str, DomainConfig]):
    """The domains, by their names."""

    model_config = ConfigDict(frozen=True)
    root: dict[Domain, DomainConfig] = {}

    @field_validator("root")
    @classmethod
    def _k3s_come_first(cls, domains: dict[str, DomainConfig]) -> dict[str, DomainConfig]:
        """Domains draw from one random stream in turn, so K3's keep their order however written."""
        return {name: domains[name] for name in DOMAINS if name in domains} | domains

    def __getitem__(self, domain: str) -> DomainConfig:
        return self.root[domain]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.root)

    def __len__(self) -> int:
        return len(self.root)

    def __getattr__(self, domain: str) -> DomainConfig:
        if domain == "root" or domain not in self.root:
            raise AttributeError(domain)
        return self.root[domain]

    def of(self, domain: str) -> DomainConfig:
        return self.root[domain]

    def only(self, domains: Iterable[str]) -> "TasksConfig":
        return TasksConfig({domain: self[domain] for domain in domains})
