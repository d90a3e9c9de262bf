"""Four ranks against one process.

Every case has a rank with no picture, experts with no token, uneven token counts, a step with
fewer examples than ranks, fragments of one token, and QK-clip at work.
"""

import functools

import on_ranks
import pytest
import torch
from on_ranks import SHAPE, Training, compute, train

from k3 import checkpoint
from k3.config.model import LoRAConfig
from k3.model import K3
from k3.model.initialize import initialize
from k3.model.lora import add_lora
from k3.train import loading

MESHES = {
    "zero-1": {"data": 4},
    "zero-2": {"data": 4, "zero": 2},
    "zero-3": {"data": 4, "zero": 3},
    "zero-3+experts": {"data": 2, "expert": 2, "zero": 3, "recompute": True},
    "zero-3+context": {"context": 2, "expert": 2, "zero": 3, "offload": True},
    "experts": {"expert": 4},
    "context": {"context": 4},
    "pipeline": {"pipeline": 4},
    "virtual-stages": {"pipeline": 4, "virtual_stages": 2},
    "experts+context": {"expert": 2, "context": 2, "zero": 2, "recompute": True},
    "experts+pipeline": {"expert": 2, "pipeline": 2, "virtual_stages": 2, "offload": True},
    "data+pipeline": {"data": 2, "pipeline": 2, "virtual_stages": 3, "zero": 2},
}
LORA = LoRAConfig(rank=4, alpha=8)
TRAININGS = {
    "rl": Training("rl"),
    "draft": Training("draft", steps=3),
    "lora": Training("sft", LORA, steps=2),
    "lora-of-experts": Training("sft", LoRAConfig(rank=4, targets=("experts",)), steps=2),
    "qat": Training("sft", qat=True, steps=1),
    "qlora": Training("sft", LoRAConfig(rank=4, quantize_base=True), qat=True, steps=1),
}


@functools.cache
def alone(parent, training):
    return train(parent, compute(), training)


def assert_same(results, expected, tolerance=1e-4):
    """Every rank's metrics and weights."""
    for metrics, weights in results:
        for ours, theirs in zip(metrics, expected[0], strict=True):
            assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance)
        assert weights.keys() == expected[1].keys()
        for name, tensor in expected[1].items():
            assert (weights[name].float() - tensor).abs().max() <= tolerance, name


def test_the_cases_are_as_hard_as_they_claim(parent):
    (first, *_), weights = alone(parent, Training())
    start = checkpoint.load(parent).state_dict()
    assert first["largest_logit"] > on_ranks.OPTIMIZER.qk_clip
    assert alone(parent, TRAININGS["lora"])[1]["loads"][:, :2].sum() == 0
    for name in ("vision_tower.encoder.blocks.0.wo.weight", "mtp.eh_proj.weight", "norm.weight"):
        assert (weights[name] - start[name]).abs().max() > 1e-3


@pytest.mark.parametrize("mesh", MESHES)
def test_pretraining_equals_one_process(ranks, parent, mesh):
    assert_same(ranks(train, parent, compute(**MESHES[mesh])), alone(parent, Training()))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("rl", "experts+context"),
        ("rl", "experts+pipeline"),
        ("rl", "zero-3+experts"),
        ("draft", "experts+context"),
        ("draft", "zero-3"),
        ("lora", "zero-3"),
        ("lora-of-experts", "experts+pipeline"),
    ],
)
def test_every_kind_of_training_equals_one_process(ranks, parent, name, mesh):
    training = TRAININGS[name]
    results = ranks(train, parent, compute(**MESHES[mesh]), training)
    assert_same(results, alone(parent, training))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("qat", "experts+pipeline"),
        ("qlora", "experts"),
        ("qat", "zero-3"),
        ("qlora", "zero-3+experts"),
    ],
)
def test_a_step_under_qat_equals_one_process(ranks, parent, name, mesh):
    """After it, weights that differ by 1e-7 tip some inputs over to the next level of MXFP8.

    They do so in one process with another micro-batch size too, so the validation is held less
    tightly than the step.
    """
    (step, validation), weights = alone(parent, TRAININGS[name])
    for (own_step, own_validation), own in ranks(
        train, parent, compute(**MESHES[mesh]), TRAININGS[name]
    ):
        assert_same([([own_step], own | {"loads": weights["loads"]})], ([step], weights))
        assert own_validation == pytest.approx(validation, rel=5e-3)


@pytest.mark.parametrize("setting", [{"recompute": True}, {"offload": True}])
def test_recomputing_and_offloading_change_no_bit(parent, setting):
    metrics, weights = train(parent, compute(**setting))
    assert metrics == alone(parent, Training())[0]
    torch.testing.assert_close(weights, alone(parent, Training())[1], atol=0, rtol=0)


def test_recomputing_saves_most_of_the_activations(parent):
    def peak(**setting):
        learner = Training().learner(parent, compute(**setting))
        batch = on_ranks.Batch.of([range(48)])
        with on_ranks.Allocations() as allocations:
            output = learner.model(batch)
            assert output.hidden.requires_grad
            return sum(allocations.alive.values())

    # The routers' histograms and the weights that a layer touches count on both sides.
    assert peak(recompute=True) < 0.7 * peak()


@pytest.mark.parametrize("mesh", ["zero-1", "zero-2", "zero-3", "experts+pipeline"])
def test_muon_orthogonalises_in_bf16_too(ranks, parent, mesh):
    name, training = "layers.0.mlp.up_proj.weight", Training(steps=1)
    metrics, weights = ranks(train, parent, compute(precision="bf16", **MESHES[mesh]), training)[0]
    assert metrics[0]["loss"] == pytest.approx(alone(parent, training)[0][0]["loss"], rel=0.01)
    lr, start = metrics[0]["lr"], checkpoint.load(parent).state_dict()[name]
    update = (start * (1 - 0.1 * lr) - weights[name]) / (lr * 0.2 * 48**0.5)
    values = torch.linalg.svdvals(update)
    assert 0.6 < values.min() < values.max() < 1.25


def test_zero_splits_the_optimiser_and_cuts_through_matrices(ranks, parent):
    total = sum(p.numel() for p in checkpoint.load(parent).parameters())
    sizes, cut = zip(*ranks(on_ranks.optimizer_sizes, parent, compute(data=4)), strict=True)
    assert any(cut)
    assert total < sum(sizes) and max(sizes) < 0.27 * total


def test_a_fresh_model_on_any_mesh_is_the_one_that_a_process_draws(ranks):
    whole = K3(SHAPE)
    initialize(whole, 0)
    whole, seen = whole.state_dict(), set()
    for rank, (_, share) in enumerate(ranks(on_ranks.build, SHAPE, compute(expert=2, pipeline=2))):
        for name, tensor in share.items():
            rows = slice(rank % 2 * 4, rank % 2 * 4 + 4) if ".experts." in name else slice(None)
            assert torch.equal(tensor, whole[name][rows]), name
        seen |= share.keys()
    assert seen == whole.keys()


def test_loading_with_lora_equals_adding_it_to_a_loaded_model(parent):
    expected = checkpoint.load(parent)
    add_lora(expected, LORA, 5)
    opened = loading.stored(parent, compute(), 5, lora=LORA)
    torch.testing.assert_close(opened.state_dict(), expected.state_dict(), atol=0, rtol=0)
    trains = [[p.requires_grad for p in model.parameters()] for model in (opened, expected)]
    assert trains[0] == trains[1]


@pytest.mark.parametrize("mesh", [{"expert": 4}, {"pipeline": 4}])
def test_no_rank_ever_builds_more_than_its_share(ranks, tmp_path, mesh):
    shape = SHAPE.model_copy(update={"moe": SHAPE.moe.model_copy(update={"experts": 32})})
    total = sum(t.nbytes for t in K3(shape).state_dict().values())
    for source in (shape, on_ranks.store_parent(tmp_path, shape)):
        for peak, share in ranks(on_ranks.build, source, compute(**mesh)):
            held = sum(tensor.nbytes for tensor in share.values())
            assert held <= peak < held + 0.03 * total
            assert held < 0.4 * total


def test_every_rank_computes_as_many_pairs_whatever_the_routing(ranks, parent):
    for taken in ranks(on_ranks.pairs_computed, parent, compute(expert=4)):
        assert taken == [20 * SHAPE.moe.chosen] * (SHAPE.layers - 1)


def test_a_stage_sends_only_the_blocks_that_its_receiver_lacks(ranks, parent):
    site = compute(data=2, pipeline=2, virtual_stages=2)
    first, _, second, _ = ranks(on_ranks.messages_sent, parent, site)
    # Each stage ends one block. With the sum, all blocks so far would make 2, 3 and 4 tensors.
    assert (first, second) == ([2, 2, 2], [2, 2, 2])


@pytest.mark.parametrize(("name", "packed"), [("lora", False), ("qlora", True), ("draft", False)])
@pytest.mark.parametrize("mesh", ["experts+pipeline", "zero-3"])
def test_shares_are_saved_as_one_official_checkpoint(ranks, parent, tmp_path, mesh, name, packed):
    site = compute(**MESHES[mesh])
    batch, hidden = ranks(
        on_ranks.train_and_export, parent, site, TRAININGS[name], tmp_path, packed
    )[0]
    assert len(list(tmp_path.glob("model-*-of-000008.safetensors"))) == 8
    torch.testing.assert_close(checkpoint.load(tmp_path)(batch).hidden, hidden, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("zero-2", None, {}),
        (None, "experts+pipeline", {"kind": "sft", "lora": LORA}),
        ("data+pipeline", "experts", {}),
        ("zero-3", "experts+pipeline", {}),
        ("zero-2", "zero-3+experts", {"kind": "sft", "lora": LORA}),
    ],
)
def test_a_checkpoint_resumes_on_other_ranks(ranks, parent, tmp_path, before, after, kind):
    def run(mesh, *arguments, **keywords):
        if mesh is None:
            return train(parent, compute(), *arguments, **keywords)
        return ranks(train, parent, compute(**MESHES[mesh]), *arguments, **keywords)[0]

    run(before, Training(steps=2, **kind), save=tmp_path)
    metrics, weights = alone(parent, Training(**kind))
    assert_same([run(after, Training(**kind), first=2, restore=tmp_path)], (metrics[2:], weights))


def test_on_the_same_mesh_a_rank_reads_only_its_part_and_goes_on_bit_for_bit(
    ranks, parent, tmp_path
):
    site = compute(data=2, pipeline=2)
    ranks(train, parent, site, Training(steps=1), save=tmp_path)
    for rank, files in enumerate(ranks(on_ranks.files_to_restore, parent, site, tmp_path)):
        assert {f for f in files if "optimizer" in f} == {f"optimizer-{rank:05}.safetensors"}
    resumed, unbroken = (
        ranks(train, parent, site, Training(steps=2), first=1, restore=tmp_path),
        ranks(train, parent, site, Training(steps=2)),
    )
    torch.testing.assert_close(resumed[0][1], unbroken[0][1], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "mesh", "optimizer", "lora"),
    [
        ("llama", "zero-1", "adamw", None),
        ("granitemoe", "zero-2", "muon", None),
        ("lfm2", "zero-2", "adamw", LORA),
        ("llama", "zero-3", "muon", None),
        ("granitemoe", "zero-3", "adamw", None),
        ("lfm2", "zero-3", "adamw", LORA),
    ],
)
def test_a_published_model_on_four_ranks_equals_one_process(
    ranks, published, tmp_path, kind, mesh, optimizer, lora
):
    folder, one, four = published(kind), tmp_path / "one", tmp_path / "four"
    one.mkdir(), four.mkdir()
    losses = on_ranks.train_published(folder, compute(), optimizer, lora, one)
    for own in ranks(
        on_ranks.train_published, folder, compute(**MESHES[mesh]), optimizer, lora, four
    ):
        assert own == pytest.approx(losses, rel=1e-4)
    start, ours, theirs = (
        checkpoint.load(f).state_dict() for f in (folder, four / "model", one / "model")
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    assert max((ours[name] - start[name]).abs().max() for name in start) > 1e-3


def test_ranks_with_different_examples_say_so(ranks, parent):
    errors = ranks(on_ranks.error_of, on_ranks.step_with_own_examples, parent, compute(pipeline=4))
    assert errors == ["RuntimeError: the ranks were given different examples for one step"] * 4


def test_a_mesh_that_does_not_fit_the_model_is_refused(ranks, parent):
    (error, *_) = ranks(on_ranks.error_of, train, parent, compute(pipeline=4, virtual_stages=3))
    assert error.startswith("UserError: compute.parallel.pipeline × virtual_stages is 12")
