"""The operations to implement, each with its NumPy reference and an expert's C."""

from dataclasses import dataclass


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
