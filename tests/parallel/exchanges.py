"""What the ranks of test_overlap.py run."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import on_ranks
import torch
from torch import distributed
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from k3.cli.benchmarks import overlap
from k3.config.compute import ParallelConfig
from k3.config.model import LoRAConfig, MoEConfig
from k3.kernels.dispatch import select
from k3.model.attention import MLA
from k3.model.lora import AdaptedPackedStack, AdaptedStack, Adapter
from k3.model.moe import LatentMoE, Quantization, pack_experts
from k3.model.parallel import experts
from k3.model.parallel.context import SplitMLA
from k3.model.parallel.mesh import Mesh
from k3.records.batch import Example, offsets
from k3.train import Learner, loading
from k3.train.next_token import NextToken

MOE = MoEConfig(experts=16, chosen=2, shared=1, hidden=32, latent=32)
TOKENS = (40, 1, 17, 30)


def world():
    return Mesh.of(on_ranks.compute(data=4).parallel).world


@dataclass
class Transfer:
    dtype: torch.dtype
    dimensions: int
    backward: bool
    products: int = 0
    """Issued while it was in flight."""


class Watch(TorchDispatchMode):
    """Notes each asynchronous collective, and the matrix products before its `wait`."""

    def __init__(self):
        super().__init__()
        self.transfers, self.products, self.backward = [], 0, False

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        self.products += name in ("mm", "bmm") or "scaled_dot_product" in name
        return function(*arguments, **keywords or {})

    def noting(self, name, sent):
        """`sent` finds the tensor among the arguments."""
        begin = getattr(distributed, name)

        def begun(*arguments, **keywords):
            x, before, works = sent(*arguments), self.products, begin(*arguments, **keywords)
            self.transfers.append(transfer := Transfer(x.dtype, x.dim(), self.backward))

            def wait():
                transfer.products = self.products - before
                for work in works if isinstance(works, list) else [works]:
                    work.wait()

            work = SimpleNamespace(wait=wait)
            return [work] if isinstance(works, list) else work

        return patch.object(distributed, name, begun)


@contextmanager
def watching():
    """With PyTorch's own products, which can be seen."""
    select("torch")
    try:
        with (
            Watch() as watch,
            watch.noting("all_to_all_single", lambda _, x, *rest: x),
            watch.noting("all_gather", lambda _, x, *rest: x),
            watch.noting("batch_isend_irecv", lambda operations: operations[0].tensor),
        ):
            yield watch
    finally:
        select("auto")


def layers(kind):
    """One with all experts, and this rank's part of it."""
    torch.manual_seed(0)
    whole = LatentMoE(24, MOE, (4.0, 25.0), 1e-6)
    for weight in whole.parameters():
        weight.data.normal_(0, 0.2)
    if "packed" in kind:
        pack_experts(whole)
    if "adapted" in kind:
        whole.requires_grad_(False)
        for name, stack in list(whole.experts.named_children()):
            adapter = Adapter(torch.Size([16, 32, 32]), LoRAConfig(rank=2), 0)
            adapter.lora_b.data.normal_(0, 0.02)
            adapted = AdaptedPackedStack if "packed" in kind else AdaptedStack
            whole.experts.add_module(name, adapted(stack, adapter))
    whole.experts.quantize(Quantization(weights="rounded" in kind))
    return whole, experts.SpreadMoE(copy.deepcopy(whole), world())


def inputs(rank, among):
    generator = torch.Generator().manual_seed(rank)
    picks = torch.rand(TOKENS[rank], len(among), generator=generator).argsort()[:, : MOE.chosen]
    return torch.randn(TOKENS[rank], 24, generator=generator), torch.tensor(among)[picks]


def gradients(layer, ranks, among):
    outputs = [layer(*inputs(rank, among))[0] for rank in ranks]
    sum(y.square().sum() for y in outputs).backward()
    return outputs, {n: p.grad for n, p in layer.named_parameters() if p.requires_grad}


def in_chunks(kind, among):
    """The output and the weights' gradients, by this rank's part and by the whole layer."""
    (whole, part), group = layers(kind), world()
    with patch.object(experts, "CHUNK_PAIRS", 1):
        (y,), ours = gradients(part, [group.rank], among)
    outputs, theirs = gradients(whole, range(4), among)
    for name in ours:
        if name.startswith("experts."):
            theirs[name] = theirs[name].chunk(4)[group.rank]
        else:
            group.sum(ours[name])
    return ours | {"y": y}, theirs | {"y": outputs[group.rank]}


def expert_transfers(kind, among, *, trains, bf16=False, chunk_pairs=1, loan_pairs=1024):
    """And how far the output is from the whole layer's."""
    (whole, part), given = layers(kind), inputs(world().rank, among)
    with (
        patch.multiple(experts, CHUNK_PAIRS=chunk_pairs, LOAN_PAIRS=loan_pairs),
        torch.set_grad_enabled(trains),
        watching() as watch,
    ):
        with torch.autocast("cpu", enabled=bf16):
            y, expected = part(*given)[0], whole(*given)[0]
        if trains:
            watch.backward = True
            y.sum().backward()
    return watch.transfers, float((y - expected).detach().abs().max())


def ring_transfers():
    """And the gradients, by the ring and by one rank. The second document spans all four."""
    group, config, documents = world(), on_ranks.SHAPE.mla, offsets([3, 26, 3])
    qkv = torch.randn(3, 32, config.heads, 12, generator=torch.Generator().manual_seed(0))
    own = qkv.chunk(4, 1)[group.rank].clone().requires_grad_()
    with watching() as watch:
        o, _, _ = SplitMLA(MLA(24, config), group).attend(*own, documents)
        watch.backward = True
        o.square().sum().backward()
    MLA(24, config).attend(*qkv.requires_grad_(), documents)[0].square().sum().backward()
    return watch.transfers, own.grad, qkv.grad.chunk(4, 1)[group.rank]


def with_context_first(parent):
    """Four ranks are too few to get this layout by themselves."""
    site = on_ranks.compute(expert=2, context=2, nodes=2)
    with patch.object(ParallelConfig, "context_first", True):
        mesh = Mesh.of(site.parallel)
    trained = on_ranks.train(parent, site, on_ranks.Training(steps=1))
    return (mesh.context.members, mesh.expert.members), trained


def reductions(site, sequences):
    """Of the whole gradient in a step, by the benchmark's trace. Each sequence is a micro-batch."""
    shape = on_ranks.SHAPE.model_copy(update={"layers": 2, "vision": None, "mtp": False})
    learner = Learner(loading.fresh(shape, site, 0), on_ranks.OPTIMIZER, 30, site)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        learner.step(NextToken(), [Example(np.arange(41))] * sequences)
    trace = overlap.read(profiler)
    assert trace.computing[1:]
    reduced = sum(span.bytes for span in trace.transfers["gloo:reduce"])
    return reduced / sum(weight.nbytes for weight in learner.model.parameters())
