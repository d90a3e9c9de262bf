"""Each operation's Triton kernel against its PyTorch reference, on the device itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from k3.cli.benchmarks.workloads import activation_dtype
from k3.config.compute import Compute, Kernels
from k3.config.model import ModelConfig
from k3.kernels import dispatch
from k3.kernels.attention import attention, latent_attention
from k3.kernels.attn_res import attn_res
from k3.kernels.carry import Carry
from k3.kernels.head import log_acceptance, log_probs
from k3.kernels.kda import DecayGate, kda, kda_with_state
from k3.kernels.matmul import grouped_linear
from k3.kernels.mx import round_mxfp4, round_mxfp8
from k3.kernels.packed import packed_linear
from k3.kernels.pairs import gather, sort_pairs, spread
from k3.kernels.rms_norm import rms_norm
from k3.kernels.route import route
from k3.kernels.sample import sample
from k3.kernels.short_conv import short_conv
from k3.kernels.situ_glu import situ_glu
from k3.model.device import autocast
from k3.model.mx import pack_mxfp4
from k3.records.batch import offsets

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.05}
"""Of a result's relative error, by the type that the kernel multiplies in."""


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Tensor | Sequence[Tensor]]
    inputs: Sequence[Tensor]
    gradients: bool = True


@contextmanager
def using(kernels: Kernels, compute: Compute) -> Iterator[None]:
    dispatch.select(kernels)
    try:
        yield
    finally:
        dispatch.select(compute.kernels)


def errors(operation: Operation, kernels: Kernels, compute: Compute) -> list[float]:
    """Of each output and gradient, against the reference in fp32. Integers must be equal."""
    with using(kernels, compute):
        ours = _results(operation, operation.inputs, compute)
    with using("torch", compute):
        exact = _results(operation, [x.float() for x in operation.inputs], None)
    return [
        float((a - b).norm() / b.norm()) if b.is_floating_point() else float((a != b).any())
        for a, b in zip(ours, exact, strict=True)
    ]


def _results(
    operation: Operation, inputs: Sequence[Tensor], compute: Compute | None
) -> list[Tensor]:
    leaves = [x.clone().requires_grad_(operation.gradients) for x in inputs]
    with (
        torch.set_grad_enabled(operation.gradients),
        autocast(compute) if compute else nullcontext(),
    ):
        returned = operation.function(*leaves)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    if operation.gradients:
        generator = torch.Generator().manual_seed(0)
        slopes = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
        outputs += torch.autograd.grad(outputs, leaves, slopes)
    return [y.detach() for y in outputs]


def operations(c: ModelConfig, lengths: Sequence[int], compute: Compute) -> dict[str, Operation]:
    """At a model's sizes, on packed sequences of these lengths; when decoding, a token of each."""
    full = partial(torch.randn, device=compute.device)
    half = partial(full, dtype=activation_dtype(compute))
    tokens, count, cu = sum(lengths), len(lengths), offsets(lengths)
    steps, rows = torch.arange(count + 1), torch.arange(count).flip(0)
    heads, d, mla, moe = c.kda.heads, c.kda.head_dim, c.mla, c.moe
    key, latent = mla.key_dim + mla.shared_key_dim, mla.kv_rank + mla.shared_key_dim

    def kda_inputs(n: int) -> list[Tensor]:
        gating = (full(n, heads).sigmoid(), full(heads) / 4, full(heads * d) - 3)
        return [*(half(n, heads, d) for _ in range(4)), *gating, full(count, heads, d, d)]

    def chunked(q: Tensor, k: Tensor, v: Tensor, z: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        beta, rate, bias, start = rest
        return kda_with_state(q, k, v, z, beta, DecayGate(rate, bias, c.kda.gate_bound), cu, start)

    def decoded(q: Tensor, k: Tensor, v: Tensor, z: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        beta, rate, bias, states = rest
        gate = DecayGate(rate, bias, c.kda.gate_bound)
        return kda(q, k, v, z, beta, gate, steps, Carry(states, rows)), states

    scores, bias = full(tokens, moe.experts).sigmoid(), full(moe.experts) / 10
    chosen = scores.topk(moe.chosen).indices
    slots, bounds = sort_pairs(chosen, chosen.flatten().bincount(minlength=moe.experts))
    width, taps = moe.latent or c.width, full(heads * d, c.kda.conv_size)
    pairs, stack = half(slots.numel(), width), full(moe.experts, moe.hidden, width)
    with using("torch", compute):
        packed = pack_mxfp4(stack)
    logits, targets = half(2, count, c.vocab_size), rows.to(compute.device)
    settings = (torch.linspace(0, 1, count), torch.full((count,), -1.0), rows, rows)
    return {
        "kda": Operation(chunked, kda_inputs(tokens)),
        "kda, decoding": Operation(decoded, kda_inputs(count), gradients=False),
        "short_conv": Operation(
            partial(short_conv, cu_seqlens=cu), [half(tokens, heads * d), taps]
        ),
        "short_conv, decoding": Operation(
            lambda x, windows: (short_conv(x, taps, steps, Carry(windows, rows)), windows),
            [half(count, heads * d), full(count, c.kda.conv_size - 1, heads * d)],
            gradients=False,
        ),
        "attention": Operation(
            lambda q, k, v: attention(q * key**-0.5, k, v, cu)[:2],
            [half(tokens, mla.heads, size) for size in (key, key, mla.value_dim)],
        ),
        "attention, decoding": Operation(
            lambda q, past: latent_attention(q, past, mla.kv_rank, steps, cu[:-1], cu.diff() - 1),
            [half(count, mla.heads, latent) * latent**-0.5, half(tokens, latent)],
            gradients=False,
        ),
        "rms_norm": Operation(
            lambda x, weight, gate: rms_norm(x, weight, c.norm_eps, gate),
            [half(tokens, heads, d), full(d), half(tokens, heads, d)],
        ),
        "attn_res": Operation(
            lambda w, *sources: attn_res(sources, w, c.norm_eps),
            [full(c.width) * c.width**-0.5, *full(3, tokens, c.width)],
        ),
        "situ_glu": Operation(
            lambda gate, up: situ_glu(gate, up, *c.situ or (4.0, 25.0)),
            list(half(2, tokens, moe.hidden)),
        ),
        "route": Operation(
            lambda x: route(x, bias, moe.chosen, histogram=False)[:2], [scores], gradients=False
        ),
        "pairs": Operation(
            lambda x, y, weights: (spread(x, slots), gather(y, slots, weights)),
            [half(tokens, width), pairs, full(tokens, moe.chosen)],
        ),
        "matmul": Operation(partial(grouped_linear, offsets=bounds), [pairs, stack]),
        "packed": Operation(lambda x: packed_linear(x, *packed, bounds), [pairs], gradients=False),
        "mx": Operation(
            lambda w, x: (
                round_mxfp4(w).view(torch.int32),
                round_mxfp8(x).float().view(torch.int32),
            ),
            [stack, pairs],
            gradients=False,
        ),
        "head": Operation(
            lambda x: (log_probs(x, targets, 0.7), log_acceptance(x, logits[1].to(x.dtype))),
            [logits[0]],
        ),
        "sample": Operation(lambda x: sample(x, *settings), [logits[0].float()], gradients=False),
    }
