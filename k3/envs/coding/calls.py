"""What a model's program returns for hidden calls, as text to compare outside the sandbox."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.caller import canonical
from k3.sandbox import Limits, Sandbox, open_sandbox

NANO_LIMITS = Limits(cpu_seconds=2, wall_seconds=20, memory_bytes=2**28, processes=1)

_CALLER = Path(__file__).with_name("caller.py").read_text("utf-8")
_FENCED = re.compile(r"```[\w+]*[ \t]*\r?\n(.*?)```", re.DOTALL)


def program_in(reply: str, function: str) -> str:
    """The last fenced block that defines the function; or else the first; or else all the text."""
    blocks: list[str] = _FENCED.findall(reply)
    defining = [block for block in blocks if defines(block, function)]
    return defining[-1] if defining else blocks[0] if blocks else reply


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
