"""Sampling, scoring and streaming from weights that no rank has all of."""

import on_ranks
import pytest
import torch
from on_ranks import SHAPE, Training, compute

from k3 import checkpoint
from k3.checkpoint import shards
from k3.config.model import LoRAConfig
from k3.infer.builtin import BuiltinEngine
from k3.kernels.dispatch import select
from k3.kernels.native import bf16_unit
from k3.model import K3
from k3.records.batch import Example
from k3.train import loading

MESHES = {
    "zero-3": {"data": 4, "zero": 3},
    "experts": {"expert": 4},
    "zero-3+experts": {"data": 2, "expert": 2, "zero": 3},
    "pipeline": {"expert": 2, "pipeline": 2},
}
LORA = LoRAConfig(rank=4, alpha=8)
QLORA = Training("sft", LoRAConfig(rank=4, quantize_base=True), qat=True)
in_bf16 = pytest.mark.skipif(not bf16_unit(), reason="this processor has no bf16 products")


def assert_same_replies(results, expected, tolerance=1e-4):
    for own in results:
        assert [tokens for tokens, _ in own] == [tokens for tokens, _ in expected]
        for (_, ours), (_, theirs) in zip(own, expected, strict=True):
            assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize(
    ("mesh", "draft"), [("zero-3", 0), ("experts", 2), ("zero-3+experts", 2), ("pipeline", 0)]
)
def test_ranks_with_uneven_requests_write_what_one_process_does(ranks, parent, mesh, draft):
    expected = on_ranks.sample_frozen(parent, compute(), 0)
    results = ranks(on_ranks.sample_frozen, parent, compute(**MESHES[mesh]), draft)
    assert_same_replies(results, expected)


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "lfm2"])
def test_a_sharded_published_model_writes_what_one_process_does(ranks, published, kind):
    expected = on_ranks.sample_frozen(published(kind), compute(), 0)
    results = ranks(on_ranks.sample_frozen, published(kind), compute(**MESHES["zero-3"]), 0)
    assert_same_replies(results, expected)


@pytest.mark.parametrize("mesh", ["zero-3+experts", "pipeline"])
def test_a_trainer_samples_from_its_newest_weights(ranks, parent, mesh):
    expected = on_ranks.sample_between_steps(parent, compute())
    assert expected[0][1] != pytest.approx(expected[len(expected) // 2][1], abs=1e-3)
    results = ranks(on_ranks.sample_between_steps, parent, compute(**MESHES[mesh]))
    assert_same_replies(results, expected, 1e-3)


def test_ranks_may_want_different_models_at_once(ranks, parent, published):
    folders = [parent, published("llama")]
    expected = on_ranks.score_by_turns(folders, compute())
    for own in ranks(on_ranks.score_by_turns, folders, compute(**MESHES["zero-3"])):
        assert own == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("mesh", "training"),
    [("zero-3", Training("sft", LORA)), ("zero-3+experts", QLORA), ("pipeline", Training("sft"))],
)
def test_every_rank_streams_the_tensors_of_the_checkpoint(ranks, parent, tmp_path, mesh, training):
    results = ranks(on_ranks.stream_and_save, parent, compute(**MESHES[mesh]), training, tmp_path)
    stored = {name: tensor.read() for name, tensor in shards.scan(tmp_path).items()}
    for own in results:
        torch.testing.assert_close(own, stored, atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "packed"), [("llama", True), ("granitemoe", False)])
def test_a_published_model_passes_through_shards_unchanged(
    ranks, published, tmp_path, kind, packed
):
    checkpoint.save(checkpoint.load(published(kind)), source := tmp_path / "one", packed=packed)
    site = compute(**MESHES["zero-3"])
    ranks(on_ranks.copy_through_stream, source, site, four := tmp_path / "four", packed)
    ours, theirs = (shards.scan(f / "mxfp4" if packed else f) for f in (four, source))
    assert len({tensor.path for tensor in ours.values()}) > 1
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].read(), theirs[name].read()) for name in theirs)
    assert checkpoint.load(four).precision == checkpoint.load(source).precision


def test_a_damaged_published_model_is_refused_on_every_rank(ranks, published, tmp_path):
    checkpoint.convert(published("llama"), tmp_path / "model")
    stored = {name: tensor.read() for name, tensor in shards.scan(tmp_path / "model").items()}
    del stored[name := "model.layers.1.mlp.up_proj.weight"]
    shards.write_file(stored, tmp_path / "model" / shards.SINGLE)
    site = compute(**MESHES["zero-3"])
    for error in ranks(on_ranks.error_of, on_ranks.sample_frozen, tmp_path / "model", site, 0):
        assert error == (
            f"UserError: {tmp_path / 'model'}: the tensors do not match config.json: missing {name}"
        )


def test_a_rank_holds_its_share_and_one_layer(ranks, tmp_path):
    shape = SHAPE.model_copy(update={"layers": 16, "mtp": False})
    total = sum(tensor.nbytes for tensor in K3(shape).state_dict().values())
    source = on_ranks.store_parent(tmp_path, shape)
    for held, updated in ranks(on_ranks.bytes_held, source, compute(**MESHES["zero-3"])):
        assert len(held) == 2 * 15 and 0.25 * total < min(held) and max(held) < 0.4 * total
        assert updated < 0.27 * total


@in_bf16
@pytest.mark.parametrize("kind", ["k3", "llama", "granitemoe"])
@pytest.mark.parametrize(("lora", "kept"), [(None, "float32"), (LORA, "bfloat16")])
def test_layers_compute_in_bf16_and_only_what_trains_has_a_master(
    ranks, parent, published, kind, lora, kept
):
    folder = parent if kind == "k3" else published(kind)
    losses, *_ = on_ranks.train_in_bf16(folder, compute(), lora)
    site = compute(precision="bf16", **MESHES["zero-3"])
    for own, stored, gathered in ranks(on_ranks.train_in_bf16, folder, site, lora):
        assert own[0] == pytest.approx(losses[0], rel=0.01)
        assert own[0] - own[1] > 0.5 * (losses[0] - losses[1]) > 0
        assert (stored, gathered) == (f"torch.{kept}", "torch.bfloat16")


@in_bf16
@pytest.mark.parametrize("kind", ["k3", "llama", "gpt2", "granitemoe", "lfm2"])
def test_one_process_keeps_the_base_of_lora_in_bf16_too(
    parent, published, tmp_path, caplog, request, kind
):
    """On PyTorch's products, which unlike those in C++ refuse a mix of types, as on a GPU."""
    request.addfinalizer(lambda: select("auto"))
    folder = parent if kind == "k3" else published(kind)
    site = compute(precision="bf16").model_copy(update={"kernels": "torch"})
    model = loading.stored(folder, site, 0, lora=LORA)
    frozen = [weight for weight in model.layers.parameters() if not weight.requires_grad]
    assert sum(w.nbytes for w in frozen) < 2.2 * sum(w.numel() for w in frozen)
    (tokens, log_probs), *_ = on_ranks.replies(model, site)

    def scores(own):
        return BuiltinEngine(own, site).score([Example([7, 8, 9, *tokens])])[0][2:]

    assert scores(model) == pytest.approx(log_probs, rel=0.02)
    assert "reads the whole sequence" not in caplog.text
    checkpoint.save(model, tmp_path)
    for source in (folder, tmp_path):
        assert scores(checkpoint.load(source)) == pytest.approx(scores(model), abs=0.05)


@in_bf16
def test_the_heads_scale_is_not_rounded_to_bf16(published):
    folder = published("granitemoe", logits_scaling=6.0)
    model = loading.stored(folder, compute(precision="bf16"), 0, lora=LORA)
    assert model.lm_head.scale == pytest.approx(1 / 6, rel=1e-6)
