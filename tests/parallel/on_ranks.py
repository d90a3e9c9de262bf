"""What the tests run, alike in one process and on several ranks."""

import importlib
import io
import pickle
import weakref
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from k3 import checkpoint
from k3.checkpoint import stream
from k3.config.compute import Compute, ParallelConfig
from k3.config.model import LoRAConfig, ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Request, Sampling
from k3.model.balance import QuantileBalancer
from k3.model.lora import merge_lora
from k3.model.parallel.fsdp import local
from k3.model.parallel.mesh import Mesh
from k3.model.parallel.shard import held_rows
from k3.pipeline.job import Job
from k3.records.batch import Batch, Example
from k3.records.storage import Storage
from k3.records.store import WorkFolder
from k3.rl.loss import PolicyLoss
from k3.train import Learner, loading
from k3.train.acceptance import Acceptance
from k3.train.next_token import NextToken, read

SHAPE = ModelConfig(
    vocab_size=320,
    width=32,
    layers=8,
    block_size=2,
    dense_hidden=48,
    kda={"heads": 2, "head_dim": 16},
    mla=dict(heads=2, q_rank=12, kv_rank=16, key_dim=8, shared_key_dim=4, value_dim=12),  # noqa: C408
    moe={"experts": 8, "chosen": 2, "shared": 1, "hidden": 32, "latent": 32},
    vision=dict(layers=1, width=8, heads=2, qkv_width=16, hidden=16, positions=(4, 4)),  # noqa: C408
)
# The threshold is low enough for QK-clip to act. With the usual epsilon, AdamW would turn an error
# of 1e-9 in a gradient that happens to be near zero into a tenth of a step.
OPTIMIZER = OptimizerConfig(lr=3e-3, qk_clip=0.5, epsilon=1e-6)
# Advantages of both signs cancel, so more of RL's gradients are near zero: at the epsilon above,
# another micro-batch size alone moves an embedding by 1.5e-5 in one process.
RL_OPTIMIZER = OPTIMIZER.model_copy(update={"epsilon": 1e-5})
TIMINGS = {"tokens_per_second", "mfu", "peak_share", "peak_memory"}
TIMINGS |= {"sampling_seconds", "grading_seconds", "training_seconds"}
LENGTHS = ((47, 3, 25, 2, 31, 12, 9), (4, 3), (2,), (26, 26, 19))
"""Of each step's examples: more than ranks, fewer, and fewer tokens than ranks."""


def compute(tokens=48, precision="fp32", **parallel):
    config = ParallelConfig(timeout_seconds=300, **parallel)
    return Compute(parallel=config, micro_batch_tokens=tokens, precision=precision, threads=1)


class _Pickler(pickle.Pickler):
    """PyTorch would write an archive for each tensor."""

    dispatch_table = {torch.Tensor: lambda x: (torch.from_numpy, (x.numpy(force=True),))}


def serve(pipe, link):
    loading.SMALL_MODEL = 0  # The tests' models are sharded as large ones would be.
    world = Mesh.of(compute(data=4).parallel).world
    while call := world.first(pipe.recv() if world.rank == 0 else None):
        result = io.BytesIO()
        _Pickler(result).dump(call())
        results = world.gather(result.getvalue())
        if world.rank == 0:
            pipe.send(results)


def store_parent(folder, shape=SHAPE):
    """Its mixes are not neutral, and its first two experts, a whole rank's, are never chosen."""
    model, generator = loading.fresh(shape, Compute(), 0), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "res_proj" in name or "correction_bias" in name:
            tensor.normal_(0, 0.1, generator=generator)
        if "correction_bias" in name:
            tensor[:2] = -2
    checkpoint.save(model, folder)
    return folder


def examples(step, replay=False):
    """Only the first step's longest and the last step's shortest example have pictures."""
    rng, made = np.random.default_rng(step), []
    for length in LENGTHS[step % len(LENGTHS)]:
        tokens, pictures = rng.integers(64, size=length), []
        if length in (47, 19):
            tokens[2:6] = tokens[9:15] = SHAPE.placeholder
            sizes = ((4, 4), (4, 6))
            pictures = [(rng.random((r * c, 3, 14, 14), np.float32), (1, r, c)) for r, c in sizes]
        experts = rng.random((length - 1, SHAPE.layers - 1, 5)).argsort()[..., :2] + 3
        weights, advantages = rng.random((2, length - 1), np.float32)
        old = np.full(length - 1, -5.8, np.float32)
        experts = experts.astype(np.int16) if replay else None
        made.append(Example(tokens, weights, pictures, experts, old, advantages - 0.5))
    return made


class Pinned:
    """The histograms of one process, for all who train from the same parent.

    A score that differs by 1e-7 can fall into the next bin, which moves a bias by half a bin: more
    than the tolerance. So a histogram is held to the recorded one, and that one is then used.
    """

    def __init__(self, parent):
        self.file = parent.with_suffix(".npz")
        self.recorded = dict(np.load(self.file)) if self.file.exists() else {}

    def balancer(self, model, step):
        names = {module: name for name, module in model.named_modules()}
        recorded = self.recorded

        class Balancer(QuantileBalancer):
            def update(self, router, histogram):
                known = recorded.setdefault(f"{step}/{names[router]}", histogram.numpy())
                crossed = (histogram.numpy() - known).cumsum(1)
                assert not crossed[:, -1].any() and abs(crossed).sum() <= 2 + known.sum() // 200
                super().update(router, torch.from_numpy(known))

        return Balancer()


def record_histograms(parent):
    training = Training()
    learner = training.learner(parent, compute())
    for index in range(training.steps):
        training.step(learner, index)
    np.savez_compressed(learner.pinned.file, **learner.pinned.recorded)


@dataclass(frozen=True)
class Training:
    kind: str = "pretrain"
    lora: LoRAConfig | None = None
    qat: bool = False
    steps: int = len(LENGTHS)

    def learner(self, parent, site):
        if self.kind == "draft":
            model = loading.drafting(parent, site, 0)
        else:
            model = loading.stored(parent, site, 0, qat=self.qat, lora=self.lora)
        balancer = QuantileBalancer() if self.kind == "pretrain" else None
        optimizer = RL_OPTIMIZER if self.kind == "rl" else OPTIMIZER
        learner = Learner(model, optimizer, 30, site, balancer)
        learner.pinned = Pinned(parent) if balancer and site.precision == "fp32" else None
        return learner

    def step(self, learner, index):
        if getattr(learner, "pinned", None):
            learner.model.balance_with(learner.pinned.balancer(learner.model, index))
        batch = examples(index, replay=self.kind == "rl")
        objective = {
            "pretrain": NextToken(0.3),
            "sft": NextToken(),
            "rl": PolicyLoss(PolicyConfig()),
            "draft": Acceptance(3),
        }[self.kind]
        return {k: v for k, v in learner.step(objective, batch).items() if k not in TIMINGS}


def weights(learner):
    """The whole model's, put together from the rows that each rank holds."""
    model, rows = learner.model, {}
    own = [
        (n, held_rows(model, n, t).start, local(t).clone()) for n, t in model.state_dict().items()
    ]
    for name, first, values in chain(*learner.mesh.world.gather(own)):
        if len(values):
            assert torch.equal(rows.setdefault(name, {}).setdefault(first, values), values), name
    return {name: torch.cat([runs[first] for first in sorted(runs)]) for name, runs in rows.items()}


def train(parent, site, training=Training(), first=0, restore=None, save=None):
    """Each step's metrics, a validation, and the whole model's weights."""
    learner = training.learner(parent, site)
    if restore:
        learner.restore(restore)
    metrics = [training.step(learner, index) for index in range(first, training.steps)]
    if save:
        learner.save(save)
    reading = read(learner.model, examples(0), site)
    metrics.append({"nats": reading.nats, "tokens": reading.tokens})
    return metrics, weights(learner) | {"loads": reading.loads}


def train_published(folder, site, name, lora, out):
    """Two steps on groups that share a prompt, with a checkpoint and a new learner in between."""
    config = OptimizerConfig(name=name, lr=3e-3, epsilon=1e-4)
    losses, rng = [], np.random.default_rng(0)
    for step in range(2):
        learner = Learner(loading.stored(folder, site, 0, lora=lora), config, 30, site)
        if step:
            learner.restore(out)
        prompts = rng.integers(64, size=(3 - 2 * step, 5)).tolist()
        weights = np.array([0, 0, 0, 0, 1, 1, 1], np.float32)
        group = [Example([*p, *rng.integers(64, size=3)], weights) for p in prompts for _ in "abc"]
        losses.append(learner.step(NextToken(), group)["loss"])
        learner.save(out)
        learner.mesh.world.wait()
    checkpoint.save(learner.model, out / "model")
    return losses


def train_and_export(parent, site, training, folder, packed):
    learner = training.learner(parent, site)
    training.step(learner, 0)
    batch = Batch.of([range(20)])
    with torch.no_grad():
        hidden = learner.replica()(batch).hidden
    if not site.parallel.fsdp:
        merge_lora(learner.model)
    checkpoint.save(learner.model, folder, packed=packed)
    return batch, hidden


def replies(model, site, draft=0):
    """Rank 0 has none to write, and the others' differ in number and length."""
    world, engine = model.mesh.world, BuiltinEngine(model, site, draft)
    asked = [(1, 3, 2), (2, 9, 6), (2, 2, 1), (3, 5, 4)]
    own = [Request(range(7, 7 + n), most) for r, n, most in asked if r % world.size == world.rank]
    written = engine.generate(own, Sampling((), temperature=0))
    return list(chain(*world.gather([(c.tokens, c.log_probs.tolist()) for c in written])))


def sample_frozen(folder, site, draft):
    return replies(loading.frozen(folder, site), site, draft)


def sample_between_steps(parent, site):
    training = Training("sft")
    learner = training.learner(parent, site)
    before = replies(learner.replica(), site)
    training.step(learner, 0)
    return before + replies(learner.replica(), site)


def score_by_turns(folders, site):
    engines = [BuiltinEngine(loading.frozen(folder, site), site) for folder in folders]
    world, turns = Mesh.of(site.parallel).world, [(0, 1), (1, 1, 0), (), (1,)]
    own = [
        float(engines[which].score([Example(range(rank, 9))])[0].sum())
        for rank in world.share(len(turns))
        for which in turns[rank]
    ]
    return list(chain(*world.gather(own)))


def stream_and_save(parent, site, training, folder):
    learner = training.learner(parent, site)
    training.step(learner, 0)
    checkpoint.save(learner.model, folder, packed=training.qat)
    return dict(stream.tensors(learner.model))


def copy_through_stream(source, site, folder, packed):
    model, copy = loading.frozen(source, site), loading.frozen(source, site)
    for weight in copy.parameters():
        local(weight).zero_()
    stream.load(copy, stream.tensors(model))
    checkpoint.save(copy, folder, packed=packed)


def bytes_held(folder, site):
    """The weights in memory as each layer's experts start, in a frozen model and in a trainer."""
    held = []

    def note(model, *_):
        storages = [local(weight).untyped_storage() for weight in model.parameters()]
        held.append(sum({own.data_ptr(): own.nbytes() for own in storages}.values()))

    frozen, learner = loading.frozen(folder, site), Training("sft").learner(folder, site)
    for model in (frozen, learner.model):
        for layer in model.layers[1:]:
            layer.block_sparse_moe.experts.register_forward_pre_hook(partial(note, model))
    BuiltinEngine(frozen, site).generate([Request([1, 2], 1)], Sampling(()))
    learner.step(NextToken(), [Example(np.arange(9))])
    return held, sum(piece.nbytes for piece in learner.optimizer.muon.parameters.values())


def train_in_bf16(folder, site, lora):
    """The losses, and the types in which a matrix is kept and multiplied."""
    model, seen = loading.stored(folder, site, 0, lora=lora), []
    layer = model.layers[0]
    name = next(n for n, w in layer.named_parameters() if "q_proj" in n and "lora" not in n)
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.get_parameter(name).dtype))
    learner = Learner(model, OptimizerConfig(lr=1e-2, warmup=0), 30, site)
    batch = [Example(np.arange(12) + 9 * index) for index in range(4)]
    losses = [learner.step(NextToken(), batch)["loss"] for _ in range(2)]
    return losses, str(layer.get_parameter(name).dtype), str(seen[-1])


def files_to_restore(parent, site, folder):
    return Training().learner(parent, site).files(folder)


def optimizer_sizes(parent, site):
    """The elements that this rank updates, and the matrices of which it has only some gradient."""
    optimizer = Training().learner(parent, site).optimizer
    (zero,) = optimizer.zeros
    shard = zero.shards[zero.group.rank]
    inside = [
        name
        for name in optimizer.muon.blocks
        if zero.starts[name] < shard.start < zero.starts[name] + zero.weights[name].numel()
    ]
    return sum(piece.numel() for piece in optimizer.muon.parameters.values()), inside


class Allocations(TorchDispatchMode):
    """The most bytes of tensors that were alive at once, of those made inside the block."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.alive:
                    self.alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def build(source, site):
    with Allocations() as allocations:
        if isinstance(source, Path):
            model = loading.stored(source, site, 0)
        else:
            model = loading.fresh(source, site, 0)
    return allocations.peak, {name: local(t) for name, t in model.state_dict().items()}


def pairs_computed(parent, site):
    """For each layer, the token-expert pairs that this rank's own and borrowed experts took."""
    from k3.model.moe import Experts

    learner, forward, taken = Training().learner(parent, site), Experts.forward, {}
    for layer in learner.model.layers[1:]:
        layer.register_forward_pre_hook(lambda *_: taken.update({len(taken): 0}))

    def counting(self, x, offsets):
        taken[len(taken) - 1] += len(x)
        return forward(self, x, offsets)

    Experts.forward = counting
    try:
        learner.step(NextToken(), [Example(np.arange(21) + 7 * i) for i in range(4)])
    finally:
        Experts.forward = forward
    return list(taken.values())


def messages_sent(parent, site):
    """The tensors in each message that this rank sends for one micro-batch, in order."""
    learner, send, sizes = Training().learner(parent, site), distributed.isend, []

    def noting(message, *arguments):
        sizes.append(len(message))
        return send(message, *arguments)

    distributed.isend = noting
    try:
        learner.step(NextToken(), [Example(np.arange(9))])
    finally:
        distributed.isend = send
    return sizes


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def step_with_own_examples(parent, site):
    Training().learner(parent, site).step(NextToken(), [Example([1, 2, distributed.get_rank()])])


def run_stage(stage, parents, folder, site):
    """All ranks write into one folder, as if their files had been collected."""
    work, curve = WorkFolder(Storage(str(folder)), "key"), []
    work.out.mkdir(parents=True, exist_ok=True)
    job = Job(stage.name, 0, parents, work.out, site, work, lambda *point: curve.append(point[2]))
    last = importlib.import_module(f"k3.pipeline.stages.{stage.module}").run(job, stage.settings)
    untimed = [{k: v for k, v in point.items() if k not in TIMINGS} for point in (*curve, last)]
    return untimed, work.out
