"""A vLLM plug-in with which the Python of its CUDA wheel runs on a CPU.

Triton's interpreter runs its Triton kernels. The operations that only its CPU build compiles are
written here in PyTorch, for plain causal attention and SwiGLU experts.
"""

import functools
from types import SimpleNamespace

import torch
from torch.nn import functional as F


def cache(key, value, key_cache, value_cache, slots, *_, **__):
    """key: [tokens, heads, size]; key_cache: [blocks, heads, block, size]"""
    real, block = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for new, pages in ((key, key_cache), (value, value_cache)):
        pages[slots[real] // block, :, slots[real] % block] = new[real]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest
):
    assert rest["causal"] and not rest["softcap"] and rest["alibi_slopes"] is rest["s_aux"] is None
    block, starts, counts = key_cache.shape[2], query_start_loc[:-1], query_start_loc.diff()
    for count in counts.unique().tolist():
        rows = (counts == count).nonzero()[:, 0]
        lengths, tokens = seq_lens[rows], starts[rows, None] + torch.arange(count)
        places = torch.arange(lengths.max())
        # Beyond a sequence's end the cache holds anything, even NaN.
        read = places.minimum(lengths[:, None] - 1)
        pages = block_table[rows].gather(1, read // block)
        k, v = (own[pages, :, read % block].transpose(1, 2) for own in (key_cache, value_cache))
        visible = places <= (lengths[:, None] - count + torch.arange(count))[:, None, :, None]
        output[tokens] = F.scaled_dot_product_attention(
            query[tokens].transpose(1, 2), k, v, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(1, 2)


def experts(_, *, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **__):
    """w1: [this worker's experts, gate and up, width]. The compiled one takes no `expert_map`."""
    local = topk_ids if expert_map is None else expert_map[topk_ids]
    output.zero_()
    for expert in range(len(w1)):
        gate, up = F.linear(hidden_states, w1[expert]).chunk(2, 1)
        share = (topk_weights * (local == expert)).sum(1, keepdim=True)
        output += share * F.linear(F.silu(gate) * up, w2[expert])


def gumbel_sample(logits, slots, temperatures, seeds, positions, **_):
    noise = torch.zeros_like(logits)
    for row, slot, position in zip(noise, slots, positions.tolist(), strict=True):
        if temperatures[slot]:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), position)))
            row.uniform_(generator=generator).log_().neg_().log_()
    return (logits - noise).argmax(1)


def patch_triton_once():
    """The interpreter would patch the language again at each call of a device function."""
    from triton.runtime import interpreter

    patch, done = interpreter._patch_lang, set()

    def once(function):
        if function.__module__ not in done:
            done.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = once


@functools.cache
def register():
    from vllm import _cpu_ops
    from vllm.config import CompilationMode
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.sample import sampler

    patch_triton_once()
    registry._run_in_subprocess = lambda inspect: inspect()  # It only guards against starting CUDA.
    topk_topp_sampler.HAS_TRITON = False  # The interpreter fails on it; vLLM has one in PyTorch.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = lambda weight, output, isa: output.copy_(weight)
    CPUUnquantizedExperts.apply = experts
    _cpu_ops.cpu_attn_reshape_and_cache = cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    # Interpreted, vLLM's own takes a second for each token of a real vocabulary.
    own = sampler.gumbel_sample
    sampler.gumbel_sample = lambda x, *a, **k: (own if x.shape[1] <= 1024 else gumbel_sample)(
        x, *a, **k
    )

    def defaults(config):
        config.model_config.enforce_eager = True
        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False

    CpuPlatform.apply_config_platform_defaults = staticmethod(defaults)
