"""Decoding on a CPU without Python between the kernels: K3, the Llama family, and their drafts.

Each layer is written here a second time, as calls of a `Program`, for weights that stand still. The
modules' own `forward` is the reference, and runs whatever `obstacle` finds that this cannot.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from k3.kernels import int8
from k3.kernels.int8 import Int8Matrix
from k3.kernels.kda.cpu import WIDEST
from k3.kernels.program import TOKENS, Operand, Program, Rows, Run
from k3.model import K3
from k3.model.attention import KDA, MLA, ShortConv
from k3.model.basic import MLP, Caps, Linear, RMSNorm
from k3.model.cache import Cache, Window
from k3.model.causal import CausalLM
from k3.model.eagle import Eagle
from k3.model.layer import MTP, Layer
from k3.model.moe import Experts, LatentMoE, PackedStack, Router, StackedLinear
from k3.model.mx import pack_mxfp4
from k3.records.batch import Batch

LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
"""By name, since a probe of a few tokens cannot show what a model does far into a sequence."""
_K3_PARTS = {Layer, MTP, KDA, MLA, ShortConv, MLP, Linear, RMSNorm, LatentMoE, Router, Experts}
_K3_PARTS |= {StackedLinear, PackedStack, nn.Identity, nn.ModuleList, nn.ModuleDict}

Values = dict[Hashable, Tensor | int]


def obstacle(model: CausalLM) -> str | None:
    """Why the model's passes cannot be compiled, if they cannot."""
    if model.mesh.sharded:
        return "it is sharded"
    if any(weight.dtype != torch.float32 for weight in model.parameters()):
        return "its weights are not in fp32"
    if isinstance(model, K3):
        c, layers = model.config, [*model.layers, *filter(None, [model.mtp])]
        others = {type(part) for layer in layers for part in layer.modules()} - _K3_PARTS
        if c.foreign_parts or others:
            return f"it has {', '.join(c.foreign_parts or sorted(t.__name__ for t in others))}"
        return None if c.kda.gate_bound and c.kda.head_dim <= WIDEST else "its KDA is not K3's"
    config: Any = model.get_submodule("module").config
    if config.model_type not in LLAMAS:
        return f"it is not of type {', '.join(LLAMAS)}"
    if getattr(config, "sliding_window", None) or config.hidden_act != "silu":
        return "it has a sliding window, or another activation than SiLU"
    head: Any = model.lm_head
    if head.scale != 1 or head.cap or head.projection.bias is not None:
        return "its head has a bias, a scale or a cap"
    return None


class _Matrices:
    """What each projection multiplies by, made once for all of a model's programs."""

    def __init__(self, model: Any, in_int8: bool) -> None:
        mlps = set() if isinstance(model, K3) else {m.owner for m in model.rounded_matrices}
        self.mxfp4 = mlps if model.precision.weights else set()
        self.mxfp8_inputs = mlps if model.precision.activations else set()
        self._in_int8 = in_int8
        self._made: dict[nn.Module, Tensor | Int8Matrix] = {}

    def of(self, projection: Any) -> Tensor | Int8Matrix:
        if projection not in self._made:
            self._made[projection] = self._make(projection.weight, projection in self.mxfp4)
        return self._made[projection]

    def _make(self, weight: Tensor, mxfp4: bool) -> Tensor | Int8Matrix:
        if not (self._in_int8 and int8.fits(weight)):
            return weight
        return Int8Matrix.of_mxfp4(*pack_mxfp4(weight)) if mxfp4 else Int8Matrix.rounded(weight)


class Compiled:
    """A model's programs, each written when it is first run. Drop it before a weight changes."""

    def __init__(
        self, model: CausalLM, draft: MTP | Eagle | None, recording: bool, in_int8: bool
    ) -> None:
        self.model, self.draft, self.recording = model, draft, recording
        self._matrices = _Matrices(model, in_int8)
        self._table = model.embed_tokens.get_parameter("weight")
        if not isinstance(model, K3):
            published: Any = model
            self._decoder, self._tapped = published.module.get_decoder(), published.tap_layers

    def write_programs(self) -> None:
        """Rounding a large model's weights takes longer than a client would wait for a token."""
        _ = self._reading, self._head, self.draft and (self._checking, self._guessing)

    def forward(self, batch: Batch, window: Window) -> Tensor:
        """Returns the head's input, and appends to the histories all that `Target` keeps."""
        tokens, model, count = batch.tokens, self.model, batch.tokens.shape[0]
        hidden = torch.empty(count, model.hidden_size)
        values: Values = {"ids": tokens, "table": self._table, "index": tokens, "result": hidden}
        if not isinstance(model, K3):
            cos, sin = self._decoder.rotary_emb(hidden, window.positions[None])
            values |= _paged(window, cos[0].chunk(2, 1)[0], sin[0].chunk(2, 1)[0])
        elif batch.images:
            values |= {"table": model.start(batch).depth.running, "index": torch.arange(count)}
        if self.recording:
            values["stack"] = stack = torch.empty(count, 4, model.hidden_size)
        writer, run, replay = self._checking if window.tentative else self._reading
        run(count, writer.bind(window) | values)
        if replay:

            def again(kept: Window, places: Tensor) -> None:
                replay(count, writer.bind(kept) | {"kept": places, "count": places.shape[0]})

            window.replays.append(again)
        if self.recording:
            window.append("outputs", stack.bfloat16())
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = torch.empty(hidden.shape[0], self.model.vocab_size)
        self._head(hidden.shape[0], {"x": hidden.contiguous(), "logits": logits})
        return logits

    def guess(
        self, features: Tensor, tokens: Tensor, window: Window, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Target.guess`."""
        eagle, count = self.draft if isinstance(self.draft, Eagle) else None, ends.shape[0]
        size = eagle.shape.draft_vocab_size if eagle else self.model.vocab_size
        logits, further = torch.empty(count, size), torch.empty(count, self.model.hidden_size)
        writer, run = self._guessing
        values = writer.bind(window) | {"x": features, "table": self._table, "index": tokens}
        if eagle:
            values |= _paged(window, *eagle.midlayer.turns(window.positions))
        run(tokens.shape[0], values | {"lasts": ends, "logits": logits, "further": further})
        return eagle.widen(logits) if eagle else logits, further

    @cached_property
    def _reading(self) -> tuple["_Writer", Run, Run | None]:
        return self._write_pass(tentative=False)

    @cached_property
    def _checking(self) -> tuple["_Writer", Run, Run | None]:
        return self._write_pass(tentative=True)

    def _write_pass(self, tentative: bool) -> tuple["_Writer", Run, Run | None]:
        model, size = self.model, self.model.hidden_size
        w = _Writer(self._matrices, tentative)
        if isinstance(model, K3):
            hidden, taps = w.k3(model)
        else:
            hidden, taps = w.llama(self._decoder, size, self._tapped)
        w.copy(hidden, w.named("result", size))
        if self.draft:
            w.append("tokens", w.named("ids", 1, 8), (), torch.int64)
            w.append("features", w.features(self.draft, taps), (size,))
        if self.recording:
            w.copy(w.cat(*taps, hidden), w.named("stack", 4 * size))
        run = w.finish()
        for kda, inputs in w.recurrences:
            w.replay(kda, inputs)
        return w, run, w.finish() if w.recurrences else None

    @cached_property
    def _guessing(self) -> tuple["_Writer", Run]:
        w, size, draft = _Writer(self._matrices), self.model.hidden_size, self.draft
        assert draft is not None
        inputs = (w.named("x", size), w.embed(size))
        if isinstance(draft, MTP):
            head, (hidden, further) = self.model.lm_head, w.mtp(draft, *inputs)
        else:
            head, (hidden, further) = draft.lm_head, w.eagle(draft, *inputs)
        lasts, count = w.variables("lasts", "sequences")
        w.copy(further, w.named("further", size), take=lasts, rows=count)
        w.head(w.copy(hidden, take=lasts, rows=count), head, count)
        return w, w.finish()

    @cached_property
    def _head(self) -> Run:
        w, head = _Writer(self._matrices), self.model.lm_head
        w.head(w.named("x", self.model.hidden_size), getattr(head, "projection", head), TOKENS)
        return w.finish()


def _paged(window: Window, cos: Tensor, sin: Tensor) -> Values:
    visible = window.visible()
    return {
        "cos": cos.contiguous(),
        "sin": sin.contiguous(),
        "pitch": visible.table.shape[1],
        "pages": visible.table,
        "owners": visible.sequences,
        "firsts": visible.firsts,
        "ends": visible.ends,
    }


class _Writer(Program):
    """Each method writes what the `forward` of the module that it is given does."""

    def __init__(self, matrices: _Matrices, tentative: bool = False) -> None:
        super().__init__()
        self.matrices, self.tentative = matrices, tentative
        self.recurrences: list[tuple[KDA, Sequence[Rows]]] = []
        """Of a tentative pass, with their inputs."""
        self._states: dict[Hashable, tuple[int, ...]] = {}
        self._histories: dict[Hashable, tuple[tuple[int, ...], torch.dtype]] = {}
        self._bound: Cache | None = None

    # The KV cache.

    def bind(self, window: Window) -> Values:
        """The variables that a pass has from its window."""
        if (cache := window.cache) is not self._bound:
            self._bound = cache
            for key, shape in self._states.items():
                window.carry(key, *shape)
            for key, (shape, dtype) in self._histories.items():
                cache.history(key, shape, dtype)
        return {
            **cache.states,
            **cache.histories,
            "sequences": window.rows.shape[0],
            "cu_seqlens": window.cu_seqlens,
            "rows": window.rows,
            "past": window.past,
            "starts": window.starts,
            "slots": window.slots,
        }

    def variables(self, *names: str) -> list[Operand]:
        return list(map(self.variable, names))

    def carry(self, key: Hashable, *shape: int) -> Operand:
        self._states[key] = shape
        return self.variable(key)

    def append(
        self, key: Hashable, x: Rows, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Rows:
        self._histories[key] = shape, dtype
        return self.copy(x, self.named(key, x.width, x.itemsize), put=self.variable("slots"))

    # What all models have.

    def embed(self, size: int, to: Rows | None = None) -> Rows:
        return self.copy(self.named("table", size), to, take=self.variable("index"))

    def project(self, x: Rows, *projections: nn.Module) -> list[Rows]:
        x = self.round_mxfp8(x) if projections[0] in self.matrices.mxfp8_inputs else x
        products = self.linears(x, *map(self.matrices.of, projections))
        for y, projection in zip(products, projections, strict=True):
            if (bias := getattr(projection, "bias", None)) is not None:
                self.add(y, bias)
        return products

    def linear(self, x: Rows, projection: nn.Module) -> Rows:
        return x if isinstance(projection, nn.Identity) else self.project(x, projection)[0]

    def norm(self, x: Rows, norm: Any, gate: Rows | None = None) -> Rows:
        if isinstance(norm, nn.Identity | None):
            return x
        eps = norm.eps if isinstance(norm, RMSNorm) else norm.variance_epsilon
        return self.rms_norm(x, norm.weight, eps, gate)

    def glu(self, gate: Rows, up: Rows, caps: Caps) -> Rows:
        if caps is None:
            self.call("swiglu", gate.numel, gate, up)
        else:
            self.call("situ_glu_forward", gate.numel, *caps, gate, up, gate)
        return gate

    def mlp(self, x: Rows, mlp: Any) -> Rows:
        gate, up = self.project(x, mlp.gate_proj, mlp.up_proj)
        return self.linear(self.glu(gate, up, getattr(mlp, "caps", None)), mlp.down_proj)

    def head(self, x: Rows, head: nn.Module, rows: Operand) -> None:
        (logits,) = self.linears(x, self.matrices.of(head), rows=rows)
        self.copy(logits, self.named("logits", logits.width), rows=rows)

    def features(self, draft: MTP | Eagle, taps: Sequence[Rows]) -> Rows:
        if isinstance(draft, Eagle):
            return self.linear(self.cat(*map(self.norm, taps, draft.fc_norm)), draft.fc)
        return taps[-1] if draft.fuse is None else self.linear(self.cat(*taps), draft.fuse)

    # The Llama family, and EAGLE-3.

    def llama(self, decoder: Any, size: int, tapped: Sequence[int]) -> tuple[Rows, list[Rows]]:
        x = self.embed(size)
        taps = [self.copy(x)]
        for depth, layer in enumerate(decoder.layers, 1):
            attn = layer.self_attn
            keys = [((attn, 1), name) for name in ("keys", "values")]
            self.add(x, self.gqa(self.norm(x, layer.input_layernorm), attn, attn.head_dim, *keys))
            self.add(x, self.mlp(self.norm(x, layer.post_attention_layernorm), layer.mlp))
            taps += [self.copy(x) for tap in tapped if tap == depth]
        return self.norm(x, decoder.norm), taps

    def eagle(self, draft: Eagle, features: Rows, embeddings: Rows) -> tuple[Rows, Rows]:
        layer = draft.midlayer
        x = self.cat(
            self.norm(embeddings, layer.input_layernorm), self.norm(features, layer.hidden_norm)
        )
        x = self.add(self.gqa(x, layer.self_attn, layer.head_dim, "keys", "values"), features)
        self.add(x, self.mlp(self.norm(x, layer.post_attention_layernorm), layer.mlp))
        return self.norm(x, draft.norm), x

    def gqa(self, x: Rows, attn: Any, size: int, keys: Hashable, values: Hashable) -> Rows:
        q, k, v = self.project(x, attn.q_proj, attn.k_proj, attn.v_proj)
        q = self.norm(q, getattr(attn, "q_norm", None))
        k = self.norm(k, getattr(attn, "k_norm", None))
        for y in (q, k):
            turns = self.variables("cos", "sin")
            self.call("rotate_halves", TOKENS, y.width // size, size // 2, *turns, y)
        shape, o = (k.width // size, size), self.empty(q.width)
        sizes = (TOKENS, q.width // size, size, *shape, self.variable("pitch"), size**-0.5, 0)
        visible = self.variables("pages", "owners", "firsts", "ends")
        cached = self.append(keys, k, shape), self.append(values, v, shape)
        self.call("paged_attention", *sizes, *visible, q, *cached, None, o)
        return self.linear(o, attn.o_proj)

    # K3.

    def k3(self, model: K3) -> tuple[Rows, list[Rows]]:
        c, taps, chosen = model.config, [], []
        # AttnRes's finished blocks, and after them the running sum.
        depth, blocks = self.empty(c.width, 1 + model.blocks_before(c.layers)), 0
        self.embed(c.width, depth[0])
        for index, layer in enumerate(model.layers):
            assert isinstance(layer, Layer)
            chosen += self.layer(depth, blocks, layer)
            blocks += layer.starts_block
            count = model.taps_before(index + 1) - model.taps_before(index)
            taps += [self.copy(depth[blocks]) for _ in range(count)]
        experts = self.cat(*chosen) if chosen else self.empty(0, itemsize=2)
        self.append("experts", experts, (len(chosen), c.moe.chosen if chosen else 1), torch.int16)
        final = self.mix(depth, blocks, model.output_attn_res_norm, model.output_attn_res_proj)
        return self.norm(final, model.norm), [*taps, final]

    def mtp(self, mtp: MTP, features: Rows, embeddings: Rows) -> tuple[Rows, Rows]:
        x = self.cat(self.norm(embeddings, mtp.enorm), self.norm(features, mtp.hnorm))
        self.layer(x := self.linear(x, mtp.eh_proj), 0, mtp)
        return self.norm(x, mtp.shared_head["norm"]), x

    def mix(self, depth: Rows, blocks: int, norm: RMSNorm | None, proj: Linear | None) -> Rows:
        if norm is None or proj is None or not blocks:
            return depth[blocks]
        y, query = self.empty(depth.width), norm.weight * proj.weight[0]
        self.call("attn_res_stacked", blocks + 1, TOKENS, y.width, norm.eps, depth, query, y)
        return y

    def layer(self, depth: Rows, blocks: int, layer: Layer) -> list[Rows]:
        """Returns the experts that it chose, if it has any."""
        x = self.mix(depth, blocks, layer.self_attention_res_norm, layer.self_attention_res_proj)
        x, attn = self.norm(x, layer.input_layernorm), layer.self_attn
        y = self.mla(x, attn) if isinstance(attn, MLA) else self.kda(x, attn)
        blocks += layer.starts_block
        running = self.copy(y, depth[blocks]) if layer.starts_block else self.add(depth[blocks], y)
        x = self.mix(depth, blocks, layer.mlp_res_norm, layer.mlp_res_proj)
        x = self.norm(x, layer.post_attention_layernorm)
        y, *chosen = (
            self.moe(x, layer.block_sparse_moe) if layer.sparse else [self.mlp(x, layer.mlp)]
        )
        self.add(running, y)
        return chosen

    def kda(self, x: Rows, kda: KDA) -> Rows:
        opening = kda.g_proj if kda.config.full_rank_gate else kda.g_a_proj
        q, k, v, z, beta, gate = self.project(
            x, kda.q_proj, kda.k_proj, kda.v_proj, kda.f_a_proj, kda.b_proj, opening
        )
        inputs = (q, k, v, self.linear(z, kda.f_b_proj), self.sigmoid(beta))
        o = self.recur(kda, inputs, update=not self.tentative)
        if self.tentative:
            self.recurrences.append((kda, inputs))
        gate = gate if kda.config.full_rank_gate else self.linear(gate, kda.g_b_proj)
        return self.linear(self.norm(o, kda.o_norm, gate), kda.o_proj)

    def replay(self, kda: KDA, inputs: Sequence[Rows]) -> None:
        """The recurrence again, over those of the tentative tokens that stay."""
        kept, count = self.variables("kept", "count")
        self.recur(kda, [self.copy(x, take=kept, rows=count) for x in inputs], update=True)

    def recur(self, kda: KDA, inputs: Sequence[Rows], update: bool) -> Rows:
        c, width = kda.config, inputs[0].width
        sequences, cu_seqlens, rows = self.variables("sequences", "cu_seqlens", "rows")
        q, k, v, o = (self.empty(width) for _ in range(4))
        convolutions = (kda.q_conv1d, kda.k_conv1d, kda.v_conv1d)
        for conv, x, y in zip(convolutions, inputs, (q, k, v), strict=False):
            carry = (self.carry(conv, c.conv_size - 1, width), rows, update)
            sizes = (sequences, width, c.conv_size, cu_seqlens)
            self.call("conv_forward", *sizes, x, conv.weight, *carry, y)
        shape = (c.heads, c.head_dim, c.head_dim)
        state, (z, beta) = self.carry(kda, *shape), inputs[3:]
        read = (cu_seqlens, q, k, v, z, beta, kda.A_log, kda.dt_bias)
        states = (rows, state, state if update else None)
        self.call("kda_forward", sequences, *shape, c.gate_bound, *read, *states, o)
        return o

    def mla(self, x: Rows, mla: MLA) -> Rows:
        c = mla.config
        querying = mla.q_a_proj if c.q_rank else mla.q_proj
        gating = [mla.g_proj] if c.output_gate else []
        q, kv, *gate = self.project(x, querying, mla.kv_a_proj_with_mqa, *gating)
        if c.q_rank:
            q = self.linear(self.norm(q, mla.q_a_layernorm), mla.q_b_proj)
        latent = kv.columns(0, c.kv_rank)
        self.copy(self.norm(self.copy(latent), mla.kv_a_layernorm), latent)
        up = mla.kv_b_proj.weight.view(c.heads, -1, c.kv_rank)
        keys, values = up.split([c.key_dim, c.value_dim], 1)
        # Takes a head's query to the latent space, and passes its shared part through.
        absorb = torch.stack([torch.block_diag(k.T, torch.eye(c.shared_key_dim)) for k in keys])
        q = self.by_head(q, absorb * (c.key_dim + c.shared_key_dim) ** -0.5)
        sequences, *places = self.variables("sequences", "cu_seqlens", "starts", "past")
        history, o = self.append(mla, kv, (kv.width,)), self.empty(c.heads * c.kv_rank)
        sizes = (sequences, c.heads, kv.width, c.kv_rank)
        self.call("latent_attention", *sizes, *places, q, history, o)
        o = self.by_head(o, values)
        return self.linear(self.sigmoid(gate[0], o) if gate else o, mla.o_proj)

    def moe(self, x: Rows, moe: LatentMoE) -> list[Rows]:
        """The output, and the chosen experts in int16."""
        c, bias = moe.gate.config, moe.gate.e_score_correction_bias
        scores, weights = self.sigmoid(self.linear(x, moe.gate)), self.empty(c.chosen)
        experts, slots = (self.empty(c.chosen, itemsize=8) for _ in range(2))
        loads, offsets = torch.zeros(2, c.experts + 1, dtype=torch.int64)
        choice = (c.experts, c.chosen, c.renormalize and c.chosen > 1, c.scale)
        self.call("route_and_weigh", TOKENS, *choice, scores, bias, experts, loads, weights)
        self.call("sort_pairs", experts.numel, c.experts, experts, loads, slots, offsets)
        latent = self.linear(x, moe.routed_expert_down_proj)
        pairs, sizes = self.empty(latent.width, c.chosen), (TOKENS, c.chosen, latent.width, slots)
        self.call("spread", *sizes, latent, None, None, None, pairs)
        routed = self.empty(latent.width)
        self.call("gather", *sizes, self.experts(pairs, moe.experts, offsets), weights, routed)
        y = self.linear(self.norm(routed, moe.routed_expert_norm), moe.routed_expert_up_proj)
        if moe.shared_experts:
            self.add(y, self.mlp(x, moe.shared_experts))
        # An index's low bytes come first.
        return [y, self.copy(experts.view(1), self.empty(1, c.chosen, 2)).view(c.chosen)]

    def experts(self, x: Rows, experts: Experts, offsets: Tensor) -> Rows:
        def product(x: Rows, stack: StackedLinear | PackedStack) -> Rows:
            if isinstance(stack, StackedLinear):
                weights = stack.matrices() if stack.held is None else stack.held
                return self.linears(x, weights, offsets=offsets)[0]
            (groups, n, k), packed = stack.shape, (stack.weight_packed, stack.weight_scale)
            y = self.empty(n, x.count)
            self.call("packed_product", groups, offsets, n, k, x, *packed, y)
            return y

        rounded = self.round_mxfp8 if experts.rounds_inputs else lambda x: x
        x = rounded(x)
        hidden = self.glu(product(x, experts.w1), product(x, experts.w3), experts.caps)
        return product(rounded(hidden), experts.w2)
