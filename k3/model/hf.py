"""Any causal language model of `transformers`, as a `CausalLM`.

What differs between architectures is found by running the model once, as it is loaded: what its
head does to the logits, and whether sequences can share a row.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from k3.config.model import LoRAConfig
from k3.errors import UserError
from k3.kernels.head import ChunkLoss, head_loss, log_probs
from k3.kernels.matmul import holding, linear
from k3.model import hf_weights
from k3.model.basic import positions
from k3.model.causal import Blocks, CausalLM, Output, by_head, whole
from k3.model.eagle import Eagle
from k3.model.hf_attention import IMPLEMENTATION, Attend, PackedAttention, attending
from k3.model.hf_weights import Matrix, Projection
from k3.model.lora import Adapter
from k3.model.moe import Quantization
from k3.model.parallel import fsdp
from k3.model.parallel.lockstep import Lockstep
from k3.model.parallel.mesh import Mesh
from k3.model.prefixes import SharedPrefixes
from k3.records.batch import Batch, offsets
from k3.seeds import derive

PADDING = 0.25
"""The most padding in a batch of sequences that run apart, as a share of its longest."""
BF16_TOLERANCE = 5e-2
"""How far two ways to the same hidden states may differ in bf16, as a share of their norm."""


class Head(nn.Module):
    """logits = cap · tanh(scale · (W h + b) / cap)"""

    def __init__(self, projection: nn.Linear, scale: float, cap: float | None) -> None:
        super().__init__()
        self.projection, self.scale, self.cap = projection, scale, cap

    def forward(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.projection.weight)
        if self.projection.bias is not None:
            logits = logits + self.projection.bias
        return self._capped(logits if self.scale == 1 else logits * self.scale)

    def loss(self, hidden: Tensor, loss: ChunkLoss) -> Tensor:
        weight: Tensor = self.projection.weight
        if self.projection.bias is not None:
            hidden = F.pad(hidden, (0, 1), value=1.0)
            weight = torch.cat([weight, self.projection.bias[:, None]], 1)
        return head_loss(
            hidden * self.scale, weight, lambda logits, rows: loss(self._capped(logits), rows)
        )

    def _capped(self, logits: Tensor) -> Tensor:
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


@dataclass(frozen=True)
class Layout:
    """What must be known of a model's use before its layers' matrices are allocated."""

    bf16: bool
    """Whether they are multiplied in bf16, and so gathered in it."""
    frozen: bool
    """Whether they are, and so need no more precision than they are multiplied in."""
    rounds: bool
    """Whether `quantize` may be asked to round weights."""
    lora: LoRAConfig | None = None


class TransformersLM(CausalLM):
    """`module` stays in eval mode: without dropout, training sees what was sampled."""

    lm_head: Head

    def __init__(
        self, module: PreTrainedModel, place: Callable[["TransformersLM"], None] | None = None
    ) -> None:
        """`place` gives its weights to a module that is on the meta device."""
        kind = module.config.model_type
        projection = module.get_output_embeddings()
        if not isinstance(projection, nn.Linear):
            raise UserError(f"a model of type {kind} has no linear head, so k3 cannot train it")
        context = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        super().__init__(projection.in_features, projection.out_features, context)
        self.module, self._kind = module.eval(), kind
        layers, table = hf_weights.decoder_layers(module), module.get_input_embeddings()
        # Not registered, or the state would have their weights twice.
        vars(self).update(layers=layers, embed_tokens=table)
        self.tap_layers = (0, max(1, len(layers) // 2), len(layers))
        """A tap is the residual stream after so many layers, as vLLM counts them for EAGLE-3."""
        self.draft: Eagle | None = None
        self.packs = False
        """Whether sequences can share a row, and prefixes with it. Else they run apart."""
        for name, part in list(layers.named_modules()):
            if type(part) is nn.Linear:
                layers.set_submodule(name, Projection(part))
        self.matrices = hf_weights.find_matrices(module)
        self._active = hf_weights.parameter_counts(module, self.matrices)[1]
        self._input_hooks: list[RemovableHandle] = []
        self._learns_positions = any(
            isinstance(part, nn.Embedding) and 0 <= len(part.weight) - (context or 0) <= 2
            for part in module.modules()
            if part is not table
        )
        self.in_bf16 = False
        """Whether its matrices are at hand only in bf16, so that every pass needs autocast."""
        if place:
            place(self)
        vars(self).update(lm_head=self._probe_head(projection))
        with self._autocast():
            self._probe()

    def allocate(self, mesh: Mesh, device: torch.device, layout: Layout) -> None:
        """Gives this rank's part of the weights on the meta device its memory, unset."""
        self.mesh, self.in_bf16 = mesh, layout.bf16
        for matrix in self.matrices if layout.frozen and layout.bf16 else ():
            matrix.original.data = matrix.original.data.bfloat16()
        if mesh.sharded:
            self._shard(device, layout)
        for buffer in self.buffers():
            buffer.data = buffer.to(device)
        empty = {id(w): _empty_like(w, device) for w in self.parameters()}
        state = {n: empty[id(w)] for n, w in self.named_parameters(remove_duplicate=False)}
        self.load_state_dict(state, strict=False, assign=True)

    def _shard(self, device: torch.device, layout: Layout) -> None:
        from torch.distributed.fsdp import register_fsdp_forward_method

        # FSDP2 remembers where a weight is, and a parametrization would move it.
        adapted = hf_weights.adaptable(self.matrices, layout.lora) if layout.lora else []
        for matrix in adapted + self.rounded_matrices * layout.rounds:
            self._parametrize(matrix)
        weights, ranks = {matrix.original for matrix in self.matrices}, self.mesh.replicas
        fsdp.shard(
            self, [fsdp.Unit(own, weights, ranks, layout.bf16) for own in self.layers], device
        )
        register_fsdp_forward_method(self, "call_module")
        fsdp.end_passes(self, self.module)
        token = Batch(torch.zeros(1, dtype=torch.int64, device=device), offsets([1]))
        Lockstep(self.module, self.mesh.world, device, lambda: self(token))

    def call_module(self, tokens: Tensor, **options: Any) -> Any:
        """Every pass goes through here, where FSDP2 can see it start and end."""
        with self._autocast():
            return self.module(input_ids=tokens, **{"use_cache": False} | options)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.in_bf16 else nullcontext()

    def forward(self, batch: Batch) -> Output:
        if batch.images is not None:
            raise UserError(f"k3 gives images only to K3, not to a model of type {self._kind}")
        longest = int(batch.cu_seqlens.diff().max())
        if self.context and longest > self.context and self._learns_positions:
            raise UserError(f"a sequence has {longest} tokens, and the model takes {self.context}")
        return self._packed(batch) if self.packs else self._apart(batch)

    def _packed(self, batch: Batch) -> Output:
        shared = SharedPrefixes.of(replace(batch, share_prefixes=True, experts=None))
        tokens, places = batch.tokens, positions(batch.cu_seqlens, 0).to(batch.tokens.device)
        if shared:
            tokens, places = shared.keep(tokens), shared.keep(places)
        output = self.run(tokens[None], places[None], PackedAttention(batch.cu_seqlens, shared))
        return output.map(shared.expand) if shared else output

    def _apart(self, batch: Batch) -> Output:
        """Sequences of about one length share a batch, padded where a causal model cannot see."""
        lengths = batch.cu_seqlens.diff().tolist()
        sequences = batch.tokens.split(lengths)
        buckets: list[list[int]] = []
        # Ranks that train a sharded model must all make as many passes.
        padding = 1 if self.mesh.sharded else PADDING
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
            if not buckets or lengths[index] < (1 - padding) * lengths[buckets[-1][0]]:
                buckets.append([])
            buckets[-1].append(index)
        outputs, firsts, row = [], torch.empty(len(lengths), dtype=torch.int64), 0
        for bucket in buckets:
            tokens = pad_sequence([sequences[index] for index in bucket], batch_first=True)
            outputs.append(self.run(tokens, attention_mask=torch.ones_like(tokens)))
            firsts[bucket] = row + tokens.shape[1] * torch.arange(len(bucket))
            row += tokens.numel()
        rows = positions(batch.cu_seqlens, firsts).to(self.device)
        parts = zip(*((o.hidden, *o.taps) for o in outputs), strict=True)
        hidden, low, middle, last = (torch.cat(part)[rows] for part in parts)
        return Output(hidden, (low, middle, last))

    def run(
        self,
        tokens: Tensor,
        places: Tensor | None = None,
        attend: Attend | None = None,
        **options: Any,
    ) -> Output:
        """`module` without its head. tokens, places: [batch, time] -> rows [batch · time, ...].

        `attend` does all attention, for a model that packs and a batch of one row.
        """
        seen: dict[nn.Module, Tensor] = {}
        head = self.lm_head.projection

        def skip_head(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen[head] = inputs[0]
            return inputs[0][:, :0]

        def tap(layer: nn.Module, _: object, output: Tensor | tuple[Tensor, ...]) -> None:
            seen[layer] = output if isinstance(output, Tensor) else output[0]

        if places is not None:
            options["position_ids"] = places
        if attend:
            # Without a padding mask the library would add its own rule for packed sequences.
            options["attention_mask"] = torch.ones_like(tokens)
        tapped = [self.layers[n - 1] if n else self.embed_tokens for n in self.tap_layers]
        with attending(attend), head.register_forward_pre_hook(skip_head), ExitStack() as hooks:
            for layer in set(tapped):
                hooks.enter_context(layer.register_forward_hook(tap))
            self.call_module(tokens, **options)
        hidden = seen[head]
        # Some models keep several residual streams, or project before the head.
        low, middle, last = (seen[t] if seen[t].shape == hidden.shape else hidden for t in tapped)
        return Output(hidden, (low, middle, last)).map(lambda x: x.flatten(0, 1))

    def logits(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, grid_thws: Tensor | None = None
    ) -> Tensor:
        if pixel_values is not None:
            raise UserError(f"k3 gives images only to K3, not to a model of type {self._kind}")
        hidden = self(Batch.of(input_ids.tolist()).to(self.device)).hidden
        logits: Tensor = self.lm_head(hidden)
        return logits.view(*input_ids.shape, -1)

    def head_loss(self, hidden: Tensor, loss: ChunkLoss) -> Tensor:
        return self.lm_head.loss(hidden, loss)

    @torch.no_grad()
    def head_log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        result = hidden.new_empty(len(hidden), dtype=torch.float32)

        def record(logits: Tensor, rows: slice) -> Tensor:
            result[rows] = log_probs(logits, targets[rows], temperature)
            return result.new_zeros(())

        self.head_loss(hidden, record)
        return result

    def quantize(self, precision: Quantization) -> None:
        hf_weights.check_quantization(self.matrices, precision)
        self.precision = precision
        while self._input_hooks:
            self._input_hooks.pop().remove()
        for matrix in self.rounded_matrices:
            if precision.weights or matrix.effective:
                self._parametrize(matrix).rounds = precision.weights
            if precision.activations:
                hook = matrix.owner.register_forward_pre_hook(hf_weights.round_input)
                self._input_hooks.append(hook)

    @property
    def rounded_matrices(self) -> list[Matrix]:
        """Those that MXFP4 applies to."""
        return hf_weights.quantizable(self.matrices)

    def add_adapters(self, config: LoRAConfig, seed: int) -> None:
        targets = hf_weights.adaptable(self.matrices, config)
        self.requires_grad_(False)
        for matrix in targets:
            adapter = Adapter(matrix.shape, config, derive(seed, matrix.name))
            self._parametrize(matrix).adapter = adapter.to(self.device)

    def merge_adapters(self) -> None:
        for matrix in self.matrices:
            if (effective := matrix.effective) and effective.adapter:
                matrix.original.data = effective.merged(matrix.original)  # In fp32.
                effective.adapter = None

    def _parametrize(self, matrix: Matrix) -> hf_weights.Effective:
        if fsdp.is_sharded(matrix.original) and not matrix.effective:
            raise RuntimeError(f"{matrix.name} was sharded with no room for an adapter or for QAT")
        if matrix.role == "experts":
            # Or the backward pass would keep a second copy of nearly all the model's weights.
            _recompute(matrix.owner)
        return matrix.parametrized()

    def recompute_layers(self) -> None:
        """Activation checkpointing. The library's own would need training mode, and dropout."""
        for layer in self.layers:
            _recompute(layer)

    def plain_state(self) -> dict[str, Tensor]:
        """The tensors that `transformers` knows, under its names, without adapters or rounding."""
        state = self.module.state_dict(keep_vars=True)
        plain = {name: t for name, t in state.items() if ".parametrizations." not in name}
        return plain | {matrix.name: matrix.original for matrix in self.matrices}

    @torch.no_grad()
    def plain_weights(self, *, rounded: bool = False) -> Iterator[tuple[str, Tensor]]:
        """`plain_state` by name in the alphabet, with adapters merged. The model stays as it is.

        Each is made as it is asked for. The ranks of a sharded model ask together.
        """
        changed = {matrix.name: matrix.effective for matrix in self.matrices}
        for name, tensor in sorted(self.plain_state().items()):
            weight = fsdp.whole(tensor)
            if effective := changed.get(name):
                weight = effective(weight) if rounded else effective.merged(weight)
            yield name, weight

    @contextmanager
    def held(self) -> Iterator[None]:
        matrices = [] if self.mesh.sharded else self.matrices
        changed = [(m, e) for m in matrices if (e := m.effective) and e.held is None]
        try:
            with torch.no_grad():
                for matrix, effective in changed:
                    # A plain tensor, or a weight that nothing changes would become its parameter.
                    effective.held = matrix.value().detach()
            weights = [m.value() for m in matrices if isinstance(m.owner, Projection)]
            weights += self.draft.parameters() if self.draft else ()
            with holding([*weights, self.lm_head.projection.weight]):
                yield
        finally:
            for _, effective in changed:
                effective.held = None

    def muon_blocks(self, per_head: bool) -> dict[str, Blocks]:
        blocks: dict[Tensor, Blocks] = {}
        for matrix in self.matrices:
            parent, name, _ = matrix.name.rsplit(".", 2)
            size = getattr(self.module.get_submodule(parent), "head_dim", None)
            blocks[matrix.original] = whole
            if per_head and size and name in ("q_proj", "k_proj", "v_proj"):
                blocks[matrix.original] = by_head(matrix.shape[0] // size)
        for adapter in self.modules():
            if isinstance(adapter, Adapter):
                blocks |= dict.fromkeys(adapter.parameters(), whole)
        if self.draft:
            blocks |= {p: whole for p in self.draft.parameters() if p.dim() == 2}
        return {name: blocks[p] for name, p in self.named_parameters() if p in blocks}

    def flops_per_token(self, context: int) -> float:
        """As if every layer had full attention. While a draft trains, of one of its steps."""
        if self.draft and self.draft.fc.weight.requires_grad:
            return 6.0 * sum(weight.numel() for weight in self.draft.parameters())
        return 6.0 * (self._active + len(self.layers) * self.hidden_size * context)

    @torch.no_grad()
    def _probe_head(self, projection: nn.Linear) -> Head:
        """Puts known values in the place of the projection's, and reads what becomes of them."""
        small, large = 2.0**-20, 2.0**40

        def replaced(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            known = torch.full_like(logits, small, dtype=torch.float32)
            return known.index_fill(-1, logits.new_ones(1).long(), large)

        with projection.register_forward_hook(replaced):
            tokens = torch.zeros(1, 2, dtype=torch.int64, device=self.device)
            low, high = self.call_module(tokens).logits[0, 0, :2].tolist()
        scale = low / small
        return Head(projection, scale, high if high < scale * large / 2 else None)

    def _probe(self) -> None:
        generator = torch.Generator().manual_seed(0)
        a, b, c = torch.randint(self.vocab_size, (3, 6), generator=generator).tolist()
        sequences = [c, a + b, a + c]
        with torch.no_grad():
            tokens = torch.tensor(sequences[1:], device=self.device)
            logits = self.call_module(tokens).logits
            hidden = self.run(tokens).hidden
            if not _agree(self.lm_head(hidden), logits.flatten(0, 1)):
                raise UserError(
                    f"a model of type {self._kind} does more to its logits than scale and cap "
                    "them, so k3 cannot train it"
                )
            if not _agree(logits[0, : len(a)], logits[1, : len(a)]):
                raise UserError(f"this {self._kind} model is not causal: its tokens see later ones")
        own = self.module.config._attn_implementation
        if obstacle := self._obstacle_to_packing(Batch.of(sequences).to(self.device), hidden):
            self._use_attention(own)
            logging.getLogger(__name__).warning(
                "%s: %s, so its sequences run apart and share no prompt", self._kind, obstacle
            )
        self.packs = not obstacle

    def _obstacle_to_packing(self, batch: Batch, apart: Tensor) -> str | None:
        """apart: the hidden states of all sequences but the first."""
        if not self._use_attention(IMPLEMENTATION):
            return "it has no attention that k3 can replace"
        embedded: list[Tensor] = []
        first = int(batch.cu_seqlens[1])
        try:
            with (
                torch.enable_grad(),
                self.embed_tokens.register_forward_hook(lambda _, __, x: embedded.append(x)),
            ):
                hidden = self._packed(batch).hidden[first:]
                # A leak too small to show in the values still has a gradient.
                (reach,) = torch.autograd.grad(hidden[:, 0].sum(), embedded[0])
        except (AttributeError, TypeError) as error:
            return f"its attention needs its mask as a tensor ({error})"
        if reach[0, :first].any():
            return "a convolution or a recurrence carries one sequence into the next"
        return None if _agree(hidden.detach(), apart) else "packing changes its outputs"

    def _use_attention(self, implementation: str) -> bool:
        if self.module._can_set_attn_implementation():
            self.module.set_attn_implementation(implementation)
        return bool(self.module.config._attn_implementation == implementation)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    # A GPU's fp32 products may round their operands to ten bits.
    tolerance = 2e-4 if ours.is_cpu else 1e-2
    if torch.is_autocast_enabled(ours.device.type):
        tolerance = BF16_TOLERANCE
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())


def _empty_like(weight: nn.Parameter, device: torch.device) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)


def _recompute(module: nn.Module) -> None:
    if "forward" not in vars(module):
        vars(module)["forward"] = functools.partial(_checkpointed, module.forward)


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    bound = functools.partial(forward, **named)
    return checkpoint(bound, *inputs, use_reentrant=False, preserve_rng_state=False)
