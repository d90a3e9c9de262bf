"""The whole model. Its parameters have the official checkpoint's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from k3.config.model import ModelConfig
from k3.errors import UserError
from k3.kernels.matmul import holding
from k3.model.basic import Linear, RMSNorm
from k3.model.cache import Window
from k3.model.causal import CausalLM, Output
from k3.model.layer import MTP, Depth, Layer, Signals, mix_parameters
from k3.model.moe import Experts, Quantization, StackedLinear
from k3.model.vision import Projector, VisionTower
from k3.records.batch import Batch, Images, offsets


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
        return self.finish(self.advance(self.start(batch), layers, batch, window))

    def start(self, batch: Batch) -> Passage:
        return Passage(Depth((), self._embed(batch)), (), Signals())

    def advance(
        self, passage: Passage, layers: range, batch: Batch, window: Window | None = None
    ) -> Passage:
        depth, taps, signals = passage
        for index, layer in zip(layers, islice(self.layers, layers.start, None), strict=False):
            replay = None
            if batch.experts is not None and layer.sparse:
                replay = batch.experts[:, index - self.config.dense_layers]
            depth, emitted = layer(depth, batch.cu_seqlens, window, replay)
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

        One placeholder stands for a whole picture, and `time` grows as it is expanded.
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
                raise UserError("the rows of input_ids differ in length once pictures are expanded")
        tokens = torch.tensor(rows)
        batch = Batch(tokens.flatten(), offsets([len(row) for row in rows]), images)
        logits: Tensor = self.lm_head(self(batch.to(self.device)).hidden)
        return logits.view(*tokens.shape, -1)

    def _embed(self, batch: Batch) -> Tensor:
        x: Tensor = self.embed_tokens(batch.tokens)
        if batch.images is None:
            return x
        if self.config.vision is None:
            raise UserError("this model has no vision tower, so it cannot take a picture")
        images = batch.images
        features = self.mm_projector(self.vision_tower(images.pixel_values, images.grid_thws))
        features = features[slice(*images.kept)]
        places = (batch.tokens == self.config.placeholder).nonzero()[:, 0]
        if len(places) != len(features):
            raise UserError(
                f"the pictures make {len(features)} tokens, "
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
        stacks = [m for m in self.modules() if isinstance(m, StackedLinear) and m.rounds]
        try:
            with torch.no_grad():
                rounded = [stack.matrices() for stack in stacks]
            for stack, matrices in zip(stacks, rounded, strict=True):
                stack.held = matrices
            with holding([*self.parameters(), *rounded]):
                yield
        finally:
            for stack in stacks:
                stack.held = None
