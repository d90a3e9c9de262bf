"""Compiles every Triton kernel for one GPU, as K3 would launch it on a million tokens.

`python ahead_of_time.py 90` needs no GPU. It prints each kernel's shared memory, and the products
of 32-bit integers that depend on which part of the data a program has.
"""

import json
import re
import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from k3.config import load_recipe
from k3.kernels.attention import gpu as attention
from k3.kernels.attention import gpu as gpu_latent
from k3.kernels.attn_res import gpu as attn_res
from k3.kernels.carry import Carry
from k3.kernels.head import gpu as head
from k3.kernels.kda import DecayGate, gpu_decode
from k3.kernels.kda import gpu as kda
from k3.kernels.matmul import gpu as matmul
from k3.kernels.mx import gpu as mx
from k3.kernels.mx.reference import E2M1, E4M3
from k3.kernels.packed import gpu as packed
from k3.kernels.pairs import gpu as pairs
from k3.kernels.rms_norm import gpu as rms_norm
from k3.kernels.route import gpu as route
from k3.kernels.sample import gpu as sample
from k3.kernels.short_conv import gpu as short_conv
from k3.kernels.situ_glu import gpu as situ_glu

TOKENS = 2**20


class AbsentGPU:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def full(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def train(*outputs):
    sum(y.float().sum() for y in outputs if y.requires_grad).backward()


def launch_all():
    c, t, cu = load_recipe("k3-2.8t").model, TOKENS, torch.tensor([0, TOKENS])
    rows, steps = torch.arange(64), torch.arange(65)

    heads, d = c.kda.heads, c.kda.head_dim
    gate, states = DecayGate(full(heads), full(heads * d), c.kda.gate_bound), full(64, heads, d, d)
    x, taps = half(t, heads, d), full(heads * d, c.kda.conv_size)
    train(*kda.kda_with_state(x, x, x, x, full(t, heads), gate, cu, full(1, heads, d, d)))
    gpu_decode.decode(*[x[:64]] * 4, full(64, heads), gate, steps, Carry(states, rows))
    train(short_conv.short_conv(x.flatten(1), taps, cu))
    short_conv.short_conv(x[:64].flatten(1), taps, steps, Carry(full(64, 3, heads * d), rows))
    train(rms_norm.rms_norm(x, full(d), c.norm_eps, x))

    m, q = c.mla, half(t, c.mla.heads, c.mla.key_dim + c.mla.shared_key_dim)
    train(*attention.attention(q, q, half(t, m.heads, m.value_dim), cu, cu, True))
    latent = m.kv_rank + m.shared_key_dim
    gpu_latent.latent_attention(
        half(64, m.heads, latent), half(t, latent), m.kv_rank, steps, rows, rows
    )

    train(rms_norm.rms_norm(full(t, c.width), full(c.width), c.norm_eps))
    sources = [full(t, c.width)] * (1 + -(-c.layers // c.block_size))
    train(attn_res.attn_res(sources, full(c.width), c.norm_eps))

    e = c.moe
    slots, _, _ = route.route(full(t, e.experts), full(e.experts), e.chosen, True)
    y, weights, hidden = (
        half(t * e.chosen, e.latent),
        full(t, e.chosen),
        half(t * e.chosen, e.hidden),
    )
    pairs.spread(half(t, e.latent), slots, weights, y, weights)
    pairs.gather(y, slots, weights)
    stack = full(e.experts, e.hidden, e.latent)
    offsets = full(e.experts + 1, dtype=torch.int64)
    train(matmul.grouped_linear(y, stack, offsets))
    codes, scales = (full(e.experts, e.hidden, e.latent // n, dtype=torch.uint8) for n in (2, 32))
    for inputs in (y, y[: e.chosen]):
        packed.packed_linear(inputs, codes, scales, offsets)
    train(situ_glu.situ_glu(hidden, hidden, *c.situ))
    mx.round_mx(stack, E2M1)
    mx.round_mx(y, E4M3)

    logits = half(t, c.vocab_size)
    sample.sample(full(64, c.vocab_size), full(64), full(64), rows, rows)
    for dlogits in (None, logits):
        head.log_probs(logits, full(t, dtype=torch.int64), 0.5, full(t), full(t), dlogits)
        head.log_acceptance(logits, logits, 1.0, full(t, 4), full(t), dlogits)


@triton.jit
def naive(x, width):
    tl.store(x + tl.program_id(0) * width, 0.0)


def narrow_products(ir):
    """Follows the values that come from a program's id or from memory through Triton's IR."""
    growing, found = set(), []
    for line in ir.splitlines():
        if statement := re.match(r"\s*(%[\w.]+).*? = \"?([\w.]+)(.*)", line):
            result, operation, rest = statement.groups()
            grows = not growing.isdisjoint(re.findall(r"%[\w.]+", rest))
            if grows or operation in ("tt.get_program_id", "tt.load"):
                growing.add(result)
            if grows and operation == "arith.muli" and re.search(r"i32>? loc", rest):
                found.append(line.strip())
    return found


def main(capability):
    driver.set_active(AbsentGPU(capability))
    report, run = [], JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        name = f"{function.fn.__module__}.{function.fn.__name__}"
        narrow = narrow_products(kernel.asm["ttir"])
        report.append(
            {"name": name, "shared": kernel.metadata.shared, "grid": grid, "narrow": narrow}
        )

    JITFunction.run = compile_only
    naive[1,](full(8), 7)
    launch_all()
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
