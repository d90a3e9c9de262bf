"""A harness's parts, loaded once in a process."""

import pkgutil
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePosixPath

import yaml
from pydantic import PydanticUserError

from k3.config.harness import HarnessConfig, McpConfig
from k3.data.read.files import File, list_files
from k3.envs.toolbox import Result, declare, invoke
from k3.errors import UserError
from k3.language import LanguageModel, open_language_model
from k3.records.failure import InfrastructureError
from k3.records.message import Tool, ToolCall

LARGEST_SKILL = 2**20

Runner = Callable[[ToolCall], Result]

_ASSEMBLING = threading.Lock()


@dataclass(frozen=True)
class Skill:
    description: str
    text: str


@dataclass(frozen=True)
class Assembly:
    config: HarnessConfig
    tools: list[tuple[Tool, Runner]]
    skills: dict[str, Skill]
    sub_agent: LanguageModel | None


def assemble(config: HarnessConfig) -> Assembly:
    with _ASSEMBLING:
        return _assemble(config)


@cache
def _assemble(config: HarnessConfig) -> Assembly:
    tools = [*map(_function, config.tools), *(pair for s in config.mcp for pair in _served(s))]
    model = config.sub_agents and config.sub_agents.model
    skills = read_skills(config.skills) if config.skills else {}
    return Assembly(config, tools, skills, open_language_model(model) if model else None)


def _function(path: str) -> tuple[Tool, Runner]:
    try:
        function = pkgutil.resolve_name(path)
        return declare(function), partial(_guarded, function)
    except (
        ImportError,
        AttributeError,
        NameError,
        TypeError,
        ValueError,
        PydanticUserError,
    ) as error:
        raise UserError(f"the tool {path}: {str(error).splitlines()[0]}") from error


def _guarded(function: Callable[..., object], call: ToolCall) -> Result:
    """A model will give a user's function arguments that its author never thought of."""
    try:
        return invoke(function, call)
    except (ConnectionError, TimeoutError) as error:
        raise InfrastructureError(f"the tool {call.name} failed: {error!r}") from error
    except (InfrastructureError, UserError):
        raise
    except Exception as error:
        return f"error: {type(error).__name__}: {error}"


@cache
def _served(config: McpConfig) -> list[tuple[Tool, Runner]]:
    from k3.envs.harness.mcp_server import McpServer

    server = McpServer(config)
    return [(tool, server.call) for tool in server.tools]


def read_skills(source: str) -> dict[str, Skill]:
    """Every `SKILL.md`; where there is none, every Markdown file."""
    pages = [file for file in list_files(source) if file.name.lower().endswith(".md")]
    named = [page for page in pages if PurePosixPath(page.name).stem.lower() == "skill"]
    skills: dict[str, Skill] = {}
    for page in named or pages:
        name, skill = _skill(page)
        if skills.setdefault(name, skill) is not skill:
            raise UserError(f"{page.url}: there is another skill called {name}")
    if not skills:
        raise UserError(f"{source}: holds no Markdown file")
    return skills


def _skill(page: File) -> tuple[str, Skill]:
    if page.size > LARGEST_SKILL:
        raise UserError(f"{page.url}: a skill may have at most {LARGEST_SKILL} bytes")
    with page.open() as stream:
        raw = stream.read()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        text = re.sub(r"\r\n?", "\n", text).strip()
        header = re.match(r"---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", text, re.DOTALL)
        fields = yaml.safe_load(header[1]) if header else {}
    except (UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"{page.url}: cannot be read: {' '.join(str(error).split())}") from None
    body, path = text[header.end() if header else 0 :].strip(), PurePosixPath(page.url)
    if not body or not isinstance(fields, dict):
        raise UserError(f"{page.url}: expected instructions, after an optional YAML header")
    name = fields.get("name") or (path.parent.name if path.stem.lower() == "skill" else path.stem)
    description = fields.get("description") or body.splitlines()[0].lstrip("# ")
    return str(name), Skill(" ".join(str(description).split()), body)
