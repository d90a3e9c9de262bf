"""The whole model. Its parameters have the official checkpoint's names."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from k3.config.model import LoRAConfig, ModelConfig
from k3.errors import UserError
from k3.kernels.matmul import gpu_autocast_dtype, holding
from k3.model import balance, lora
from k3.model.attention import KDA, MLA
from k3.model.balance import Balancer, QuantileBalancer, SignalTotals, SignBalancer
from k3.model.basic import Linear, RMSNorm
from k3.model.cache import Window
from k3.model.causal import Blocks, CausalLM, Output, by_head, whole
from k3.model.layer import MTP, Depth, Layer, Signals, mix_parameters
from k3.model.moe import Experts, Quantization, Router, StackedLinear
from k3.model.parallel.fsdp import is_sharded
from k3.model.prefixes import SharedPrefixes
from k3.model.vision import Projector, VisionTower
from k3.records.batch import Batch, Images, offsets

_NOT_MATRICES = ("embed_tokens.", "lm_head.", "conv1d.", "res_proj.", "pos_emb")


def is_matrix(name: str, weight: Tensor) -> bool:
    return weight.dim() > 1 and not any(part in name for part in _NOT_MATRICES)


def is_routed(name: str) -> bool:
    """Whether a tensor of the model's state has a row for each routed expert."""
    return ".experts." in name


class Passage(NamedTuple):
    """A forward pass between two layers."""

    depth: Depth
    taps: tuple[Tensor, ...]
    signals: Signals


class K3(CausalLM):
    embed_tokens: nn.Embedding
    lm_head: Linear

    def __init__(self, config: ModelConfig) -> None:
        """Leaves the weights unset: initialise them or load them."""
        super().__init__(config.width, config.vocab_size)
        self.config, self.takes_images = config, config.vision is not None
        self.balancer: Balancer | None = None
        table = torch.empty(config.vocab_size, config.width)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.width, _weight=table)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.output_attn_res_norm, self.output_attn_res_proj = mix_parameters(
            config, config.block_size is not None
        )
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.lm_head = Linear(config.width, config.vocab_size)
        self.mtp = MTP(config) if config.mtp else None
        if config.vision:
            self.vision_tower = VisionTower(config.vision)
            self.mm_projector = Projector(config.vision, config.width)
        # The ends of the first and the fourth block; in a shallow model, of its first two thirds.
        block = config.block_size or config.layers
        self._tapped = [
            max(1, min(blocks * block, thirds * config.layers // 3)) - 1
            for blocks, thirds in ((1, 1), (4, 2))
        ]

    def forward(self, batch: Batch, window: Window | None = None) -> Output:
        layers = range(self.config.layers)
        shared = SharedPrefixes.of(batch, self.config.placeholder if batch.images else None)
        if shared is None or window:
            return self.finish(self.advance(self.start(batch), layers, batch, window))
        experts = None if batch.experts is None else shared.keep(batch.experts)
        owned = Batch(shared.keep(batch.tokens), shared.cu_owned, batch.images, experts=experts)
        depth, taps, signals = self.advance(self.start(owned), layers, owned, shared)
        return self.finish(Passage(depth, taps, signals.expand(shared))).map(shared.expand)

    def start(self, batch: Batch) -> Passage:
        return Passage(Depth((), self._embed(batch)), (), Signals())

    def advance(
        self,
        passage: Passage,
        layers: range,
        batch: Batch,
        past: Window | SharedPrefixes | None = None,
    ) -> Passage:
        depth, taps, signals = passage
        for index, layer in zip(layers, islice(self.layers, layers.start, None), strict=False):
            replay = None
            if batch.experts is not None and layer.sparse:
                replay = batch.experts[:, index - self.config.dense_layers]
            depth, emitted = layer(depth, batch.cu_seqlens, past, replay)
            signals |= emitted
            taps += (depth.running,) * self._tapped.count(index)
        return Passage(depth, taps, signals)

    def finish(self, passage: Passage) -> Output:
        final = passage.depth.mix(self.output_attn_res_norm, self.output_attn_res_proj)
        low, middle = passage.taps
        return Output(self.norm(final), (low, middle, final), passage.signals)

    def blocks_before(self, layer: int) -> int:
        return -(-layer // self.config.block_size) if self.config.block_size else 0

    def taps_before(self, layer: int) -> int:
        return sum(index < layer for index in self._tapped)

    def logits(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, grid_thws: Tensor | None = None
    ) -> Tensor:
        """[batch, time] -> [batch, time, vocabulary].

        One placeholder stands for a whole image, and `time` grows as it is expanded.
        Placeholders that are expanded already are taken as they are.
        """
        rows, images = input_ids.tolist(), None
        if pixel_values is not None:
            if grid_thws is None:
                raise UserError("pixel_values needs grid_thws")
            images = Images(pixel_values, [tuple(g) for g in torch.as_tensor(grid_thws).tolist()])
            placeholder = self.config.placeholder
            if int((input_ids == placeholder).sum()) == len(images.grid_thws):
                counts = (height * width // 4 for _, height, width in images.grid_thws)
                rows = [
                    [t for t in row for _ in range(next(counts) if t == placeholder else 1)]
                    for row in rows
                ]
            if len({len(row) for row in rows}) > 1:
                raise UserError("the rows of input_ids differ in length once images are expanded")
        tokens = torch.tensor(rows)
        batch = Batch(tokens.flatten(), offsets([len(row) for row in rows]), images)
        logits: Tensor = self.lm_head(self(batch.to(self.device)).hidden)
        return logits.view(*tokens.shape, -1)

    def _embed(self, batch: Batch) -> Tensor:
        x: Tensor = self.embed_tokens(batch.tokens).float()
        if batch.images is None:
            return x
        if self.config.vision is None:
            raise UserError("this model has no vision tower, so it cannot take an image")
        images = batch.images
        features = self.mm_projector(self.vision_tower(images.pixel_values, images.grid_thws))
        features = features[slice(*images.kept)]
        places = (batch.tokens == self.config.placeholder).nonzero()[:, 0]
        if len(places) != len(features):
            raise UserError(
                f"the images make {len(features)} tokens, "
                f"and the input has {len(places)} placeholders"
            )
        return x.index_copy(0, places, features.to(x.dtype))

    def quantize(self, precision: Quantization) -> None:
        self.precision = precision
        for module in self.modules():
            if isinstance(module, Experts):
                module.quantize(precision)

    @contextmanager
    def held(self) -> Iterator[None]:
        dtype = gpu_autocast_dtype(next(self.parameters()))
        stacks = [m for m in self.modules() if isinstance(m, StackedLinear) and (m.rounds or dtype)]
        stacks = [stack for stack in stacks if not is_sharded(stack.weight)]
        try:
            with torch.no_grad():
                rounded = [stack.matrices().to(dtype=dtype) for stack in stacks]
            for stack, matrices in zip(stacks, rounded, strict=True):
                stack.held = matrices
            with holding([*filterfalse(is_sharded, self.parameters()), *rounded]):
                yield
        finally:
            for stack in stacks:
                stack.held = None

    def add_adapters(self, config: LoRAConfig, seed: int) -> None:
        lora.adapt_modules(self, config, seed)

    def merge_adapters(self) -> None:
        lora.merge_modules(self)

    def muon_blocks(self, per_head: bool) -> dict[str, Blocks]:
        heads = {}
        for name, module in self.named_modules() if per_head else ():
            if isinstance(module, KDA):
                for part in "qkv":
                    heads[f"{name}.{part}_proj.weight"] = by_head(module.config.heads)
            elif isinstance(module, MLA):
                c = module.config
                heads[f"{name}.{'q_b' if c.q_rank else 'q'}_proj.weight"] = by_head(c.heads)
                heads[f"{name}.kv_b_proj.weight"] = by_head(c.heads, c.key_dim, c.value_dim)
            elif name.endswith("wqkv") and self.config.vision:
                heads[f"{name}.weight"] = by_head(3 * self.config.vision.heads)
        return {n: heads.get(n, whole) for n, p in self.named_parameters() if is_matrix(n, p)}

    def flops_per_token(self, context: int) -> float:
        return self.size.flops_per_token(context)

    @functools.cached_property
    def size(self) -> "Size":
        return measure(self.config)

    def changing_state(self) -> dict[str, Tensor]:
        """Frozen experts never change. Other frozen weights may, by QK-clip."""
        weights: dict[str, Tensor] = self.state_dict(keep_vars=True)
        return {n: w for n, w in weights.items() if w.requires_grad or not is_routed(n)}

    def balance_with(self, balancer: Balancer | None) -> None:
        """Without a balancer the routers' biases stay frozen."""
        self.balancer = balancer
        for module in self.modules():
            if isinstance(module, Router):
                module.balancing = isinstance(balancer, QuantileBalancer)

    def after_step(self, totals: SignalTotals, qk_clip: float) -> dict[str, float]:
        """QK-clip, and the balancing of the routers."""
        tops = []
        for mla, largest in totals.largest_logits.items():
            tops.append(("largest_logit", top := float(largest.max())))
            if top > qk_clip and any(p.requires_grad for p in mla.parameters()):
                balance.qk_clip(mla, largest, qk_clip)
        if self.balancer:
            seen = totals.loads if isinstance(self.balancer, SignBalancer) else totals.histograms
            for router, counts in seen.items():
                self.balancer.update(router, counts)
        if totals.loads:
            loads = torch.stack(list(totals.loads.values())).float()
            tops.append(("busiest_expert", float((loads.amax(1) / loads.mean(1)).max())))
        # Of pairs with one name, a dictionary keeps the last: the largest.
        return dict(sorted(top for stage in self.mesh.pipeline.gather(tops) for top in stage))


@dataclass(frozen=True)
class Size:
    """How large a model is, without allocating it."""

    config: ModelConfig
    total: int
    """The text model, without the MTP layer."""
    active: int
    """Those of `total` that a token uses: the head counts, the embedding table does not."""
    mtp: int
    vision: int

    def flops_per_token(self, context: int) -> float:
        """Of the text model's forward and backward pass, on sequences of this length."""
        c = self.config
        mla_layers = sum(map(c.uses_mla, range(c.layers)))
        mla = c.mla.heads * (c.mla.key_dim + c.mla.shared_key_dim + c.mla.value_dim) * context / 2
        kda = 0 if c.attention else c.kda.heads * 3 * c.kda.head_dim**2
        return 6 * (self.active + mla_layers * mla + (c.layers - mla_layers) * kda)


def measure(config: ModelConfig) -> Size:
    def count(*modules: nn.Module | None) -> int:
        return sum(t.numel() for m in modules if m for t in m.state_dict().values())

    with torch.device("meta"):
        model = K3(config)
    mtp = count(model.mtp)
    vision = count(model.vision_tower, model.mm_projector) if config.vision else 0
    total = count(model) - mtp - vision
    routed = count(*(m for m in model.layers.modules() if isinstance(m, Experts)))
    idle = routed - routed * config.moe.chosen // config.moe.experts
    return Size(config, total, total - idle - count(model.embed_tokens), mtp, vision)
