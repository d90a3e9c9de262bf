"""K3's memory, counted along its code. Its parts can be spread along every axis of the mesh."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from operator import mul

from k3.config.compute import Compute, ParallelConfig
from k3.config.model import ModelConfig
from k3.config.site import Hardware
from k3.pipeline.sizing import cost
from k3.pipeline.sizing.cost import StepTime
from k3.pipeline.sizing.memory import (
    BACKWARD_GATHERS,
    BF16,
    FP32,
    MXFP4,
    REDUCED_GRADIENTS,
    ZERO_BUCKET,
    Memory,
    Weights,
    activation_size,
    head_workspace,
    muon_workspace,
)
from k3.pipeline.sizing.workload import Count, Holding, TokenSplit, Workload, shape_of

BORROWED = 2
"""Experts of each layer that MoonEP lends a rank, once the routers are balanced."""
UNPACKED_BYTES, PIECE_WEIGHTS = 8 * 2**30, 2**24
"""These mirror the checkpoint's reader and `PackedStack`, whose modules import torch."""


class K3Sizing:
    def __init__(self, config: ModelConfig) -> None:
        self.config, self.shape = config, shape_of(config)
        size = self.shape.size
        self.parameters = {key: getattr(size, key) for key in ("total", "active", "mtp", "vision")}
        self.flops_per_token = size.flops_per_token
        self.traffic = partial(cost.traffic, self.shape)
        self.largest_tensor = FP32 * max(config.vocab_size, config.dense_hidden) * config.width
        self.token_bytes = cache(partial(layer_bytes, config))
        self._mla_layers = sum(map(config.uses_mla, range(config.layers)))
        self._largest = cache(
            lambda inner: max(self.token_bytes(index, inner) for index in range(config.layers))
        )

    def objection(self, parallel: ParallelConfig) -> str | None:
        return parallel.objection(self.config.layers, self.config.moe.experts)

    def meshes(self, ranks: int, *, exactly: bool) -> Iterator[dict[str, int]]:
        """A pipeline's busiest rank sets its pace, so its best lengths follow from the layers."""
        layers, experts = self.config.layers, self.config.moe.experts
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        pipelines = {n for n in divisors if n <= layers}
        if not exactly:
            pipelines |= {-(-layers // each) for each in range(2, 9)}
        splits = [n for n in range(1, experts + 1) if experts % n == 0]
        for pipeline, context, expert in product(sorted(pipelines), divisors, splits):
            data, idle = divmod(ranks, pipeline * context * expert)
            if data and (not idle if exactly else idle < ranks / 2):
                yield {"data": data, "expert": expert, "context": context, "pipeline": pipeline}

    def weights(self, load: Workload, compute: Compute, *, frozen: bool) -> Weights:
        [whole] = self.shape.holdings(compute.parallel)
        load = replace(load, trains=None, lora=None) if frozen else load
        return _Rank(self, load, compute, whole).weights

    def resting(self, load: Workload, compute: Compute) -> Memory:
        holdings = self.shape.holdings(compute.parallel)
        fullest = {max(holdings, key=lambda held: held.count.total), holdings[-1]}
        states = (_Rank(self, load, compute, held).resting() for held in fullest)
        return max(states, key=lambda state: state.total)

    def training(self, load: Workload, compute: Compute) -> Iterator[Memory]:
        for held in self.shape.holdings(compute.parallel):
            yield from _Rank(self, load, compute, held).moments()

    def step(self, load: Workload, compute: Compute, hardware: Hardware, peak: float) -> StepTime:
        """What is offloaded goes to the host and back, while the device waits."""
        time, p = cost.step_seconds(self.shape, load, compute, hardware, peak), compute.parallel
        if not p.offload or compute.device == "cpu":
            return time
        split, layers = TokenSplit.of(load, compute), -(-self.config.layers // p.pipeline)
        each = FP32 * self.config.width if p.recompute else self._largest(activation_size(compute))
        blocks = FP32 * self.config.width * _blocks(self.config, self.config.layers)
        copied = 2 * split.batches * split.tokens * (layers * each + blocks * (p.pipeline > 1))
        return replace(time, exposed=time.exposed + copied / (1e9 * hardware.host_gb_per_second))

    def cache_bytes(self, sequences: int, tokens: int) -> int:
        """KDA's states and windows for each sequence, and MLA's latents for each token.

        The latents' arena is allocated at twice what it must hold.
        """
        c, mla = self.config, self._mla_layers
        state = c.kda.heads * c.kda.head_dim * (c.kda.head_dim + 3 * (c.kda.conv_size - 1))
        latent = c.mla.kv_rank + c.mla.shared_key_dim
        return FP32 * (sequences * (c.layers - mla) * state + 2 * tokens * mla * latent)

    def pass_bytes(self, compute: Compute) -> int:
        blocks = _blocks(self.config, self.config.layers)
        return self._largest(activation_size(compute)) + FP32 * blocks * self.config.width

    def vllm_bytes(self, load: Workload) -> int:
        whole = self.shape.whole
        return int(
            BF16 * whole.dense + (MXFP4 if load.qat or load.packed else BF16) * whole.experts
        )

    def vllm_cache(self, tokens: int, devices: int) -> int:
        """KDA's heads are split. MLA's latents serve all heads, so every device has them."""
        return self.cache_bytes(1, 0) // devices + self.cache_bytes(0, tokens) // 2 * BF16 // FP32


class _Rank:
    """One of the pipeline's. For a workload that does not train, its model is frozen."""

    def __init__(self, model: K3Sizing, load: Workload, compute: Compute, held: Holding) -> None:
        self.model, self.load, self.compute, self.held = model, load, compute, held
        self.shape, self.config, self.parallel = model.shape, model.config, compute.parallel
        p, self.inner = self.parallel, activation_size(compute)
        self.experts = self.config.moe.experts // p.expert
        """Of each layer."""
        self.replicas = p.data * p.context
        self.sharded = self._sharded() if p.fsdp else Count()
        """What ZeRO-3 takes over, before it is split."""
        self.adapters = self._share(self.shape.adapters(load.lora, held)) if load.lora else Count()
        if load.lora:
            self.packed = load.lora.quantize_base
        else:
            rounded = load.packed or (load.qat and not load.trains and not load.masters)
            stays = rounded and FP32 * self.shape.size.total > UNPACKED_BYTES
            self.packed = stays and load.trains != "all"
        self.frozen = bool(load.lora) or (p.fsdp and load.trains != "all")
        """Whether the layers' matrices keep no fp32 master."""
        self.weights, self.trained = self._weights(), self._trained()
        self.cut = self.sharded if load.trains == "all" else Count()
        self.rows = FP32 * (self.cut.matrices // p.ranks + self.cut.experts // self.replicas)
        """The bytes of this rank's part of what ZeRO-3 trains."""
        self.updated = self.rows + self._shard(self.trained.matrices, self.trained.experts)
        """Those of all the matrices that it updates."""

    def _share(self, count: Count) -> Count:
        return Count(count.matrices, count.experts // self.parallel.expert, count.tables)

    def _sharded(self) -> Count:
        """A stack is cut between experts, and padded to as many on each rank."""
        shape = self.shape
        padded = -(-self.experts // self.replicas) * self.replicas * (self.replicas > 1)
        return Count(sum(shape.projections), shape.sparse_layers * padded * shape.expert)

    def _whole(self) -> Count:
        """What ZeRO-3 leaves, or without it all that this rank holds."""
        own = self._share(self.held.count)
        experts = self._share(self.shape.mtp).experts if self.sharded.experts else own.experts
        return Count(own.matrices - self.sharded.matrices, experts, own.tables)

    def _weights(self) -> Weights:
        """What QAT rounds is gathered in fp32, and so is kept in it."""
        shape, load, p, sharded = self.shape, self.load, self.parallel, self.sharded
        dense = BF16 if self.compute.precision == "bf16" else FP32
        routed = MXFP4 if self.packed else FP32 if load.qat else dense
        matrix, expert = (dense, routed) if self.frozen else (FP32, MXFP4 if self.packed else FP32)
        whole, projections = self._whole(), self.held.projections - sharded.matrices
        kept = matrix * (projections + sharded.matrices / p.ranks)
        kept += expert * (whole.experts + sharded.experts / self.replicas)
        kept += FP32 * (whole.dense - projections + self.adapters.total)
        if load.trains == "draft" and self.held.has_head:
            draft = self._share(shape.draft)
            kept += (FP32 - expert) * draft.experts if self.config.mtp else FP32 * draft.total

        stack = routed * sharded.experts / max(1, shape.sparse_layers)
        layer = p.fsdp * max(
            dense * shape.projections[i] + stack * (shape.layers[i].experts > 0)
            for i in shape.kinds
        )
        fetched = dense * sharded.matrices * (1 - 1 / p.ranks)
        fetched += routed * sharded.experts * (1 - 1 / self.replicas)
        experts = whole.experts * (expert == FP32)
        if self.inner == BF16:
            cast = BF16 * (whole.dense - projections * (matrix == BF16) + experts)
        else:
            cast = FP32 * experts * load.qat
        return Weights(int(kept), int(layer), int(fetched), cast)

    def resting(self) -> Memory:
        tables = 2 * self._shard(self.trained.tables, 0)
        return Memory(self.weights.kept, optimizer=self.updated * (1 + self.load.adamw) + tables)

    def moments(self) -> Iterator[Memory]:
        """The optimiser's step, and the start and the end of the backward pass."""
        load, always, cut = self.load, self.resting(), self.cut
        kept, at_step = (self.rows + size for size in self._gradients(self.trained))
        muon = 0 if load.adamw else muon_workspace(self.updated, self.parallel)
        yield replace(always, gradients=at_step, workspace=muon)
        split = TokenSplit.of(load, self.compute)
        activations, workspace = self._activations(split)
        layer = max(self.shape.projections) + cut.experts // max(1, self.shape.sparse_layers)
        gathered = BACKWARD_GATHERS * self.weights.layer
        gathered += REDUCED_GRADIENTS * FP32 * layer * (cut.total > 0)
        # The first micro-batch frees its activations as it makes the gradients.
        so_far = kept * (split.batches > 1)
        yield replace(
            always, gradients=so_far, activations=activations, workspace=workspace + gathered
        )
        if gathered:
            yield replace(always, gradients=kept, workspace=gathered)

    def _shard(self, dense: int, experts: int) -> int:
        """ZeRO's share, in bytes, of one number for each of these parameters."""
        return FP32 * (dense // self.parallel.expert + experts) // self.replicas

    def _trained(self) -> Count:
        """Apart from what ZeRO-3 has taken over."""
        if self.load.trains == "draft":
            return self._share(self.shape.draft) if self.held.has_head else Count()
        return self._whole() if self.load.trains == "all" else self.adapters

    def _gradients(self, trained: Count) -> tuple[int, int]:
        """Between micro-batches, and at the step."""
        p = self.parallel
        shared = Count(
            trained.dense * (p.ranks > p.pipeline), trained.experts * (self.replicas > 1)
        )
        shard = self._shard(shared.dense, shared.experts)
        kept = (
            FP32 * (trained.total - shared.total) + shard if p.zero == 2 else FP32 * trained.total
        )
        # ZeRO reduces through a bucket, and then lays its shard out in one piece.
        return kept, kept + shard + FP32 * min(ZERO_BUCKET, shared.total)

    def _activations(self, split: TokenSplit) -> tuple[int, int]:
        """What the forward passes leave behind, and what the backward pass adds for a moment."""
        c, p, load, held = self.config, self.parallel, self.load, self.held
        stream, blocks = FP32 * split.tokens * c.width, _blocks(c, held.layers[-1] + 1)
        layers = {
            i: self._layer(i, split.tokens) for i in {self.shape.alike[i] for i in held.layers}
        }
        largest, trains_layers = max(layers.values()), load.trains != "draft"
        on_device = trains_layers and not (p.offload and self.compute.device != "cpu")

        def left_by(run: range) -> int:
            if not on_device:
                return 0
            return sum(stream if p.recompute else layers[self.shape.alike[i]] for i in run)

        runs = [
            p.layers_of(stage, c.layers) for stage in range(held.position, p.stages, p.pipeline)
        ]
        each = [left_by(run) for run in runs]
        known = 0
        for place, run in enumerate(runs if p.pipeline > 1 else ()):
            # A visit keeps the blocks that it received, in their type, those that it made, and
            # its input, which recomputation keeps anyway.
            start, end = _blocks(c, run.start), _blocks(c, run.stop)
            each[place] += (start - known) * stream * self.inner // FP32 + (end - start) * stream
            each[place] += stream * (not (p.recompute and on_device))
            known = end
        visits = _in_flight(p.pipeline, p.virtual_stages, held.position, split.batches)
        kept = max(sum(map(mul, counts, each)) for counts in visits)
        workspace = largest // 2 + (blocks + 1) * stream
        if p.context > 1:  # The ring holds a neighbour's keys and values too.
            keys = c.mla.key_dim + c.mla.shared_key_dim + c.mla.value_dim
            workspace += self.inner * split.tokens * c.mla.heads * keys
        if self.packed:  # A piece is unpacked, adapted and rounded.
            workspace += 3 * FP32 * max(PIECE_WEIGHTS, self.shape.expert // 3)
        again = largest if trains_layers and (p.recompute or p.offload) else 0
        if not held.has_head:
            return kept + again, workspace

        # Each loss keeps its gradient of the head's input, and of the head itself.
        head = FP32 * c.vocab_size * c.width * (load.trains == "all")
        ending = (1 + load.mtp_passes) * (stream + head) + 2 * stream
        ending += load.mtp_passes * self._layer(c.layers, split.tokens)
        logits = head + head_workspace(c.vocab_size, split.tokens, self.compute)
        return kept + max(again, ending), max(workspace, logits)

    def _layer(self, index: int, tokens: int) -> int:
        """With its borrowed experts, and its weights as bf16, an adapter or QAT leaves them."""
        shape, load, is_draft = self.shape, self.load, index == self.config.layers
        count = self._share(shape.draft if is_draft else shape.layers[index])
        lends = count.experts and self.parallel.expert > 1
        borrowed = shape.expert * min(self.experts, BORROWED) if lends else 0
        if self.packed and not is_draft:
            experts, borrowed = 0, int(borrowed * MXFP4)
        else:
            experts, borrowed = count.experts + borrowed, borrowed * self.inner
        is_cast = is_draft or not (self.parallel.fsdp or self.frozen)
        if self.inner == BF16:
            copies = BF16 * (experts + count.matrices * is_cast)
        else:
            copies = FP32 * experts * (load.qat or self.adapters.experts > 0)
        return tokens * self.model.token_bytes(index, self.inner) + borrowed + copies


@cache
def _in_flight(ranks: int, virtual: int, position: int, batches: int) -> set[tuple[int, ...]]:
    """Micro-batches that await their backward pass in each of a rank's stages, at the turning
    points of the interleaved schedule."""
    later = ranks - 1 - position
    ahead = 1 + (later if virtual == 1 else 2 * later + (virtual - 1) * ranks)

    def passed(passes: int, chunk: int) -> int:
        rounds, rest = divmod(passes, ranks * virtual)
        return min(batches, rounds * ranks + min(max(rest - chunk * ranks, 0), ranks))

    return {
        tuple(passed(ahead + done, c) - passed(done, virtual - 1 - c) for c in range(virtual))
        for turn in range(0, ranks * virtual, ranks)
        for done in (turn, turn + -ahead % ranks)
    }


def _blocks(config: ModelConfig, layers: int) -> int:
    """The AttnRes blocks that exist after so many layers."""
    return -(-layers // config.block_size) if config.block_size else 0


# The bytes that the backward pass needs of each token.


def layer_bytes(config: ModelConfig, index: int, inner: int) -> int:
    """`inner` is the size of a number between products. The index after the last is the MTP's."""
    is_mtp = index == config.layers
    attention = _mla(config) if is_mtp or config.uses_mla(index) else _kda(config)
    mlp = _moe(config) if index >= config.dense_layers else 3 * config.dense_hidden
    # Each of the two modules keeps a running sum, the AttnRes mix, and that mix normalised.
    streams = 2 * (2 if is_mtp or config.block_size is None else 3)
    # The MTP layer also keeps its two inputs, alone and side by side, and its output.
    streams += 5 * is_mtp
    return FP32 * streams * config.width + inner * (attention + mlp)


def _kda(config: ModelConfig) -> int:
    """q, k and v before and after the convolution; both gates; the output and its norm."""
    kda = config.kda
    return 10 * kda.heads * kda.head_dim + kda.head_dim + 2 * kda.heads


def _mla(config: ModelConfig) -> int:
    """Both latents and their norms; q and k; v, the output, its gate and their product."""
    mla = config.mla
    latents = 2 * (mla.q_rank or 0) + 2 * mla.kv_rank
    values = (4 if mla.output_gate else 2) * mla.value_dim
    return latents + mla.heads * (2 * (mla.key_dim + mla.shared_key_dim) + values + 1)


def _moe(config: ModelConfig) -> int:
    """Scores; each pair's input, gate, up, hidden and output; the sum; the shared experts."""
    moe, latent = config.moe, config.moe.latent or config.width
    pairs = moe.chosen * (2 * latent + 3 * moe.hidden)
    return moe.experts + pairs + 2 * (moe.latent or 0) + 3 * moe.shared * moe.hidden
