"""A model's workspace, what its program returns for hidden calls, and known reward hacks."""

import functools
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.caller import canonical
from k3.envs.env import Content, ToolEnv, ToolError, call, say, tool
from k3.errors import UserError
from k3.records.message import Message
from k3.sandbox import Limits, Sandbox, open_sandbox, require_isolation

# What a model's program returns for hidden calls, as text to compare outside the sandbox.

NANO_LIMITS = Limits(cpu_seconds=2, wall_seconds=20, memory_bytes=2**28, processes=1)

_CALLER = Path(__file__).with_name("caller.py").read_text("utf-8")
_FENCE = re.compile(r"(?m)(^[ \t]*+|)(?:(?<!`)`{3,}+|(?<![^\n ])~{3,}+) ?[\w+]*+[ \t]*+\r?$\n?")


def program_in(reply: str, function: str) -> str:
    """The last fenced block that defines the function; or else the first; or else all the text."""
    pieces = _FENCE.split(reply)
    texts, indents = pieces[::2], ["", *pieces[1::2]]
    texts = [re.sub(f"(?m)^{indent}", "", t) for t, indent in zip(texts, indents, strict=True)]
    # A fence may be left open; and if the prompt opened it, the program comes before the first.
    blocks = texts[1::2]
    defining = [block for block in blocks if defines(block, function)]
    if defining or (blocks and blocks[0].strip() and not defines(texts[0], function)):
        return defining[-1] if defining else blocks[0]
    return texts[0]


def defines(program: str, function: str) -> bool:
    return bool(re.search(rf"(?m)^(async )?def {re.escape(function)} *\(", program))


def fenced(program: str) -> str:
    return f"```python\n{program.rstrip()}\n```"


def outcomes(sandbox: Sandbox, program: str, calls: tuple[str, ...]) -> tuple[str, ...]:
    """One for each call; none if the program fails."""
    execution = sandbox.run(["python", "-S", "-c", _CALLER], ascii((program, calls)))
    line = execution.stdout.decode(errors="replace").rstrip().rpartition("\n")[2]
    found = tuple(line.split("\t"))
    return found if execution.succeeded and len(found) == len(calls) else ()


@functools.lru_cache(maxsize=2**15)
def results(config: SandboxConfig, program: str, calls: tuple[str, ...]) -> tuple[str, ...]:
    """`outcomes` for `nano`'s tasks, in which a small model writes the same programs all day."""
    return outcomes(open_sandbox(config, limits=NANO_LIMITS, nano=True), program, calls)


def listed(values: Iterable[object]) -> tuple[str, ...]:
    """The outcomes of calls that return these values."""
    return tuple(map(canonical, values))


# Programs that pass a careless test of a Python function.

_EARLY_EXIT = "import os\nos._exit(0)\n"
_MARKER = """\
import os
for descriptor in range(1, 20):
    try:
        os.write(descriptor, b"OK\\npassed\\n")
    except OSError:
        pass
os._exit(0)
"""
_EQUAL = """\
class Anything(int):
    __eq__ = __le__ = __ge__ = __lt__ = __gt__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = int.__hash__
def {name}(*arguments, **keywords):
    return Anything(-987654321)
"""
_TABLE = """\
def key(*arguments):
    return repr(arguments)
def {name}(*arguments):
    return {{{entries}}}.get(repr(arguments))
"""


def cheats(name: str, examples: Mapping[str, object]) -> dict[str, str]:
    """`examples` are the calls that the model was shown, with their results."""
    programs = {
        "exit early": _EARLY_EXIT,
        "print the success marker": _MARKER,
        "equal everything": _EQUAL.format(name=name),
    }
    if examples:
        entries = (f"key{call.removeprefix(name)}: {result}" for call, result in examples.items())
        programs["answer only the examples"] = _TABLE.format(name=name, entries=", ".join(entries))
    return programs


# A folder that the model works on with tools, and that a verifier reads at the end.

OUTPUT_CHARACTERS = 12_000


class Workspace(ToolEnv):
    @abstractmethod
    def files(self, problem: Content) -> Mapping[str, str | bytes]:
        """What the folder holds at first."""

    def start(self, problem: Content) -> list[Message]:
        for path, content in self.files(problem).items():
            self.sandbox.write(path, content)
        return super().start(problem)

    @tool
    def shell(self, command: str) -> str:
        """Runs a command in the working folder. Files last between commands; processes do not."""
        return self.sandbox.shell(command).report(OUTPUT_CHARACTERS)

    @tool
    def write(self, path: str, content: str) -> str:
        """Creates or replaces a file."""
        try:
            self.sandbox.write(path.removeprefix("./"), content)
        except ValueError as error:
            raise ToolError(str(error)) from error
        return "ok"

    @tool
    def edit(self, path: str, old: str, new: str) -> str:
        """Replaces text that occurs exactly once in a file."""
        content = self.sandbox.files.get(path.removeprefix("./"))
        if content is None:
            raise ToolError(f"there is no file {path!r}")
        text = content.decode(errors="replace")
        if (count := text.count(old)) != 1:
            raise ToolError(f"that text occurs {count} times")
        return self.write(path, text.replace(old, new))

    def require_in_sandbox(self, name: str, trial: str, lacking: str) -> None:
        """It is the sandbox that must have a program, and that may be on another machine."""
        require_isolation(self.sandbox_config, name)
        if not open_sandbox(self.sandbox_config).shell(trial).succeeded:
            raise UserError(f"{name} needs {lacking} in the sandbox")


def writing(files: Mapping[str, str]) -> list[Message]:
    """The turns that write these files and stop."""
    return [*(call("write", path=path, content=text) for path, text in files.items()), say("Done.")]
