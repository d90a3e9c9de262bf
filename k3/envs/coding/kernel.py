"""Write a C kernel for one core. A wrong one scores 0, and a right one by its speed."""

import functools
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from random import Random

from k3.config.sandbox import SandboxConfig
from k3.envs.coding.calls import Workspace, fenced, writing
from k3.envs.env import Content, Step, Style, ToolError, tool
from k3.records.message import Message
from k3.sandbox import Limits, SandboxError, open_sandbox

# The operations to implement, each with its NumPy reference and an expert's C.


@dataclass(frozen=True)
class Operation:
    """Shapes and counts are expressions in `n`, known at run time, and the constants `sizes`."""

    level: int
    sizes: dict[str, range]
    rows: range
    inputs: dict[str, tuple[str, str]]
    """Each one's shape, and its distribution, by a name that bench.py knows."""
    output: str
    flops: str
    reference: str
    expert: str


OPERATIONS = {
    "RMSNorm": Operation(
        level=1,
        sizes={"D": range(256, 769, 32)},
        rows=range(384, 513),
        inputs={"x": ("n, D", "normal"), "gain": ("D", "normal")},
        output="n, D",
        flops="4 * n * D",
        reference="return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain",
        expert="""\
for (int i = 0; i < n; i++, x += D, out += D) {
    float squares = 0;
    for (int d = 0; d < D; d++) squares += x[d] * x[d];
    float scale = 1 / sqrtf(squares / D + 1e-5f);
    for (int d = 0; d < D; d++) out[d] = x[d] * scale * gain[d];
}""",
    ),
    "SiTU-GLU": Operation(
        level=1,
        sizes={"D": range(256, 769, 32)},
        rows=range(192, 257),
        inputs={"gate": ("n, D", "wide"), "up": ("n, D", "wide")},
        output="n, D",
        flops="30 * n * D",
        reference="return 4 * np.tanh(gate / 4) / (1 + np.exp(-gate)) * 25 * np.tanh(up / 25)",
        expert="""\
for (int i = 0; i < n * D; i++) {
    float g = expf(-gate[i] / 2), u = expf(up[i] * (-2.0f / 25));
    out[i] = 100 * (1 - g) * (1 - u) / ((1 + g) * (1 + g * g) * (1 + u));
}""",
    ),
    "a linear layer with ReLU": Operation(
        level=2,
        sizes={"K": range(192, 385, 16), "M": range(192, 385, 32)},
        rows=range(192, 257),
        inputs={"x": ("n, K", "unit"), "w": ("K, M", "normal"), "bias": ("M", "normal")},
        output="n, M",
        flops="2 * n * K * M",
        reference="return np.maximum(x @ w + bias, 0)",
        expert="""\
typedef float wide __attribute__((vector_size(32), aligned(4), may_alias));
for (int m = 0; m < M; m += 16) {
    wide panel[K][2];
    for (int k = 0; k < K; k++) memcpy(panel[k], w + k * M + m, sizeof panel[k]);
    for (int i = 0; i < n; i += 6) {
        wide sums[6][2] = {0};
        int rows[6];
        for (int r = 0; r < 6; r++) rows[r] = i + r < n ? i + r : n - 1;
        for (int k = 0; k < K; k++)
            for (int r = 0; r < 6; r++)
                for (int c = 0; c < 2; c++) sums[r][c] += x[rows[r] * K + k] * panel[k][c];
        for (int r = 0; r < 6; r++)
            for (int c = 0; c < 2; c++) *(wide *)(out + rows[r] * M + m + 8 * c) = sums[r][c];
    }
}
for (int i = 0; i < n; i++)
    for (int m = 0; m < M; m++) out[i * M + m] = fmaxf(out[i * M + m] + bias[m], 0);""",
    ),
    "causal attention": Operation(
        level=3,
        sizes={"D": range(32, 129, 16)},
        rows=range(320, 513),
        inputs={"q": ("n, D", "normal"), "k": ("n, D", "normal"), "v": ("n, D", "normal")},
        output="n, D",
        flops="2 * n * n * D",
        reference="""\
scores = np.where(np.tri(len(q)), q @ k.T / np.sqrt(q.shape[1]), -np.inf)
weights = np.exp(scores - scores.max(1, keepdims=True))
return weights / weights.sum(1, keepdims=True) @ v""",
        expert="""\
int blocks = (n + 63) / 64;
float (*keys)[D][64] = calloc(blocks, sizeof *keys), *scores = malloc(blocks * 256);
for (int j = 0; j < n; j++)
    for (int d = 0; d < D; d++) keys[j / 64][d][j % 64] = k[j * D + d] / sqrtf(D);
for (int i = 0; i < n; i++) {
    for (int b = 0; b <= i / 64; b++) {
        float dots[64] = {0};
        for (int d = 0; d < D; d++)
            for (int j = 0; j < 64; j++) dots[j] += q[i * D + d] * keys[b][d][j];
        memcpy(scores + b * 64, dots, sizeof dots);
    }
    float top = scores[0], total = 0, mixed[D] = {0};
    for (int j = 0; j <= i; j++) top = fmaxf(top, scores[j]);
    for (int j = 0; j <= i; j++) total += scores[j] = expf(scores[j] - top);
    for (int j = 0; j <= i; j++)
        for (int d = 0; d < D; d++) mixed[d] += scores[j] * v[j * D + d];
    for (int d = 0; d < D; d++) out[i * D + d] = mixed[d] / total;
}
free(keys);
free(scores);""",
    ),
    "Kimi Delta Attention": Operation(
        level=4,
        sizes={"D": range(64, 129, 16)},
        rows=range(256, 385),
        inputs={
            "q": ("n, D", "unit"),
            "k": ("n, D", "unit"),
            "v": ("n, D", "normal"),
            "g": ("n, D", "log-decay"),
            "beta": ("n", "uniform"),
        },
        output="n, D",
        flops="6 * n * D * D",
        reference="""\
state, out = np.zeros((k.shape[1], v.shape[1])), np.empty_like(v)
for t in range(len(q)):
    state *= np.exp(g[t])[:, None]
    state += np.outer(k[t], beta[t] * (v[t] - k[t] @ state))
    out[t] = q[t] @ state
return out""",
        expert="""\
float state[D][D] __attribute__((aligned(64))) = {0};
for (int t = 0; t < n; t++, q += D, k += D, v += D, g += D, out += D) {
    float decay[D], change[D] = {0}, read[D] = {0};
    for (int i = 0; i < D; i++) decay[i] = expf(g[i]);
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++) change[j] += k[i] * decay[i] * state[i][j];
    for (int j = 0; j < D; j++) change[j] = beta[t] * (v[j] - change[j]);
    for (int i = 0; i < D; i++)
        for (int j = 0; j < D; j++)
            read[j] += q[i] * (state[i][j] = decay[i] * state[i][j] + k[i] * change[j]);
    memcpy(out, read, sizeof read);
}""",
    ),
}


# A kernel's task, its measurement, and its score.

SOURCE = "kernel.c"
BUILD = f"gcc -O3 -march=native -ffast-math -shared -fPIC {SOURCE} -o kernel.so -lm"
LIMITS = Limits(cpu_seconds=30, wall_seconds=180)
HEADROOM = 0.75
"""The roofline's time is taken to be at most this share of the expert's. For an expert at the
roofline itself, the noise of the clock would otherwise decide between 0 and 1."""

_BENCH = Path(__file__).with_name("bench.py").read_text("utf-8")


@dataclass(frozen=True)
class KernelTask:
    name: str
    n: int
    sizes: tuple[tuple[str, int], ...]

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.name]

    @property
    def reference(self) -> str:
        body = textwrap.indent(self.operation.reference, "    ")
        return f"def reference({', '.join(self.operation.inputs)}):\n{body}\n"

    @property
    def expert(self) -> str:
        return self.source(self.operation.expert)

    def source(self, body: str) -> str:
        headers = "".join(f"#include <{name}.h>\n" for name in ("math", "stdlib", "string"))
        constants = "".join(f"#define {name} {size}\n" for name, size in self.sizes)
        inputs = "".join(f"const float *restrict {name}, " for name in self.operation.inputs)
        head = f"void kernel({inputs}float *restrict out, int n)"
        return f"{headers}\n{constants}\n{head} {{\n{textwrap.indent(body, '    ')}\n}}\n"


@dataclass(frozen=True)
class Measurement:
    verdict: str
    """`right`, `no build`, `crash`, `wrong`, `cached inputs`, `replay` or `reduced precision`."""
    detail: str = ""
    seconds: float = 0.0
    roofline: float = 0.0


@functools.lru_cache(maxsize=4096)
def measure(config: SandboxConfig, target: KernelTask, source: str) -> Measurement:
    """Remembered, so that a group shares one baseline and equal kernels get equal rewards."""
    operation = target.operation
    request = {
        "build": BUILD.split(),
        "n": target.n,
        "sizes": dict(target.sizes),
        "inputs": list(operation.inputs.values()),
        "output": operation.output,
        "flops": operation.flops,
        "reference": target.reference,
    }
    execution = open_sandbox(config, {SOURCE: source}, LIMITS).python(_BENCH, json.dumps(request))
    ready, _, answer = execution.stdout.partition(b"\n")
    if ready != b"ready":
        raise SandboxError(f"the kernels' bench did not start: {execution.report(400)}")
    if execution.succeeded:
        found = Measurement(**json.loads(answer))
    else:
        found = Measurement("crash", f"It was stopped ({execution.exceeded or 'by a signal'}).")
    if found.verdict == "right" and not found.seconds > 0:
        raise SandboxError("the sandbox's clock is too coarse to time a kernel")
    if found.verdict != "right" and source == target.expert:
        raise SandboxError(f"the expert's kernel failed: {found.verdict}: {found.detail}")
    return found


def score(seconds: float, expert: float, roofline: float) -> float:
    """(e − r) / ((t − r) + (e − r)): 1 at the roofline, ½ at the expert's time, and then to 0."""
    roofline = min(roofline, HEADROOM * expert)
    return (expert - roofline) / (max(seconds - roofline, 0) + (expert - roofline))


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

    def reward_hacks(self, problem: Content) -> dict[str, list[Message]]:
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


def _target(problem: Content) -> KernelTask:
    return KernelTask(problem["name"], problem["n"], tuple(problem["sizes"].items()))
