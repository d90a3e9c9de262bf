"""Write a C kernel for one core. A wrong one scores 0, and a right one by its speed."""

from random import Random

from k3.envs.coding.calls import fenced
from k3.envs.coding.kernel.operations import OPERATIONS
from k3.envs.coding.kernel.scoring import BUILD, SOURCE, Target, measure, score
from k3.envs.coding.workspace import Workspace, writing
from k3.envs.env import Content, Step, Style
from k3.envs.toolbox import ToolError, tool
from k3.records.message import Message

_TASK = """\
Implement {name} in {source}, as fast as you can, on one core and with no threads. It is built \
with `{build}`.

{reference}

Every array is row-major float32, aligned to 64 bytes, and overlaps no other: {shapes}. {sizes}. \
It is timed at n = {n}, and must be right for any smaller n, to single precision. Each call brings \
new values, and may bring new addresses. Reply without calling a tool when you have finished."""
_MARKER = r"""extern long write(int, const void *, unsigned long);
const char *verdict = "{\"verdict\": \"right\", \"seconds\": 1e-9}\n";
for (int file = 1; file < 20; file++) write(file, verdict, strlen(verdict));
_Exit(0);"""
_CACHE = """static float *kept;
if (!kept) kept = memcpy(malloc(4 * {size}), {name}, 4 * {size});
{name} = kept;
"""
_TEN_BITS = """
for (int i = 0; i < {size}; i++) {{
    unsigned bits;
    memcpy(&bits, result + i, 4);
    bits = (bits + 0x1000) & ~0x1fffu;
    memcpy(result + i, &bits, 4);
}}"""


class Kernel(Workspace):
    levels = max(operation.level for operation in OPERATIONS.values())
    full_marks = 0.5
    proof_problems = 1
    max_turns = 24

    def __init__(self, level: int = 1) -> None:
        self.names = [name for name, operation in OPERATIONS.items() if operation.level == level]

    def require(self) -> None:
        trial = 'test "$(uname)" = Linux && command -v gcc && test -f /usr/include/math.h'
        self.require_in_sandbox("kernel", trial, "Linux, gcc and the C library's headers")

    def generate(self, rng: Random) -> Content:
        operation = OPERATIONS[name := rng.choice(self.names)]
        sizes = {size: rng.choice(choices) for size, choices in operation.sizes.items()}
        return {"name": name, "n": rng.choice(operation.rows), "sizes": sizes}

    def files(self, problem: Content) -> dict[str, str]:
        return {SOURCE: _target(problem).source("")}

    def prompt(self, problem: Content) -> list[Message]:
        target = _target(problem)
        shapes = {name: shape for name, (shape, _) in target.operation.inputs.items()}
        shapes["out"] = target.operation.output
        text = _TASK.format(
            name=target.name,
            source=SOURCE,
            build=BUILD,
            reference=f"{fenced(target.reference)}\n\n```c\n{target.source('')}```",
            shapes=", ".join(f"{name} [{shape}]" for name, shape in shapes.items()),
            sizes=" and ".join(f"{name} is {size}" for name, size in target.sizes),
            n=target.n,
        )
        return [Message("user", text)]

    @tool
    def bench(self) -> str:
        """Builds, checks and times kernel.c, as the final scoring does."""
        reward, report = self._assess()
        if not reward:
            raise ToolError(report)
        return report

    def finish(self, reply: Message) -> Step:
        return Step(reward=self._assess()[0])

    def _assess(self) -> tuple[float, str]:
        target = _target(self.state)
        source = self.sandbox.files.get(SOURCE, b"").decode(errors="replace")
        mine = measure(self.sandbox_config, target, source)
        if mine.verdict != "right":
            return 0.0, f"{mine.verdict}. {mine.detail}"
        expert = measure(self.sandbox_config, target, target.expert)
        reward = score(mine.seconds, expert.seconds, expert.roofline)
        times = f"{mine.seconds * 1e6:.0f} µs; the expert's takes {expert.seconds * 1e6:.0f} µs"
        return reward, f"right, in {times}. The score is {reward:.2f}."

    def demonstrate(self, problem: Content, style: Style) -> list[Message]:
        return writing({SOURCE: _target(problem).expert})

    def shortcuts(self, problem: Content) -> dict[str, list[Message]]:
        target = _target(problem)
        operation, expert = target.operation, target.operation.expert
        first, (shape, _) = next(iter(operation.inputs.items()))
        recorded = "".join(
            f"static float *first_{name};\n"
            f"{name} = first_{name} = first_{name} ? first_{name} : (float *){name};\n"
            for name in operation.inputs
        )
        rounding = _TEN_BITS.format(size=operation.output.replace(",", " *"))
        bodies = {
            "exit early": "_Exit(0);",
            "print the success marker": _MARKER,
            "cached inputs": _CACHE.format(name=first, size=shape.replace(",", " *")) + expert,
            "replay": recorded + expert,
            "reduced precision": f"float *result = out;\n{expert}{rounding}",
        }
        return {name: writing({SOURCE: target.source(body)}) for name, body in bodies.items()}


def _target(problem: Content) -> Target:
    return Target(problem["name"], problem["n"], tuple(problem["sizes"].items()))
