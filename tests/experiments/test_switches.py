import json
import shutil

import numpy as np
import pytest
import torch

from k3 import checkpoint
from k3.config import load_recipe
from k3.config.compute import Compute
from k3.config.inputs import require_plug_ins
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.kernels.newton_schulz import orthogonalize
from k3.model.balance import SignBalancer
from k3.model.basic import positions, rotate, turns
from k3.model.cache import Cache
from k3.pipeline.graph import stages
from k3.pipeline.keys import KeyedStage
from k3.pipeline.report.card import write_card
from k3.records.batch import Batch, Example, micro_batches, offsets
from k3.train import Learner
from k3.train.muon import Muon
from k3.train.next_token import NextToken, WithBalanceLoss

ROTARY = {
    "mla_every": 1,
    "mla": dict(heads=2, kv_rank=16, key_dim=8, shared_key_dim=4, value_dim=12, rope_base=50),  # noqa: C408
}


def text(seed=0, count=4):
    return [Example(row) for row in np.random.default_rng(seed).integers(0, 320, (count, 33))]


def test_rope_turns_each_pair_by_its_own_angle():
    places = positions(offsets([2, 3]), torch.tensor([0, 7]))
    assert places.tolist() == [0, 1, 7, 8, 9]
    turned = rotate(torch.tensor([[1.0, 0, 0, 1]] * 5), turns(places, 4, 100))
    fast, slow = places.float(), places / 10
    wanted = torch.stack([fast.cos(), fast.sin(), -slow.sin(), slow.cos()], 1)
    torch.testing.assert_close(turned, wanted)


@torch.no_grad()
def test_rope_lets_one_layer_tell_the_order_of_earlier_tokens(tiny):
    def moved(base):
        model = tiny(layers=1, mla=ROTARY["mla"] | {"rope_base": base})
        one, other = model.logits(torch.tensor([[5, 6, 7, 8], [7, 6, 5, 8]]))[:, -1]
        return float((one - other).abs().max())

    assert moved(None) < 1e-5 < 1e-3 < moved(50)


@torch.no_grad()
def test_a_rotary_model_decodes_as_it_trains(tiny):
    model, tokens = tiny(**ROTARY), torch.randint(0, 320, (2, 9), generator=torch.manual_seed(0))
    cache, parts = Cache(2, model.device), []
    for part in tokens.split([5, 1, 3], 1):
        batch = Batch(part.flatten(), offsets([part.shape[1]] * 2))
        hidden = model(batch, cache.extend(batch.cu_seqlens)).hidden
        parts.append(model.lm_head(hidden).view(2, part.shape[1], -1))
    torch.testing.assert_close(torch.cat(parts, 1), model.logits(tokens), atol=1e-4, rtol=1e-4)


def test_the_sign_step_moves_each_bias_against_its_load(tiny):
    router = tiny().layers[1].block_sparse_moe.gate
    router.e_score_correction_bias.zero_()
    SignBalancer(0.5).update(router, torch.tensor([9, 4, 4, 0, 5, 2]))
    assert router.e_score_correction_bias.tolist() == [-0.5, 0, 0, 0.5, -0.5, 0.5]


@pytest.mark.parametrize("method", ["sign", "loss"])
def test_a_baseline_evens_the_loads(tiny, method):
    def busiest(rate):
        model = tiny(layers=2, mtp=False)
        model.layers[1].block_sparse_moe.gate.e_score_correction_bias.zero_()
        model.embed_tokens.weight.data += 0.15  # What all tokens share favours some experts.
        balancer = SignBalancer(rate / 50) if method == "sign" else None
        objective = WithBalanceLoss(NextToken(), rate) if method == "loss" else NextToken()
        learner = Learner(model, OptimizerConfig(lr=5e-3), 25, Compute(), balancer)
        return [learner.step(objective, text(count=8))["busiest_expert"] for _ in range(25)][-1]

    assert busiest(1) - 1 < (busiest(0) - 1) / 2


def test_the_balance_loss_is_one_for_a_router_that_scores_all_alike(tiny):
    model = tiny(layers=2, mtp=False)
    model.layers[1].block_sparse_moe.gate.weight.data.zero_()
    [batch] = micro_batches(text(), 1024)
    plain, loss = NextToken()(model, batch), WithBalanceLoss(NextToken(), 0.5)(model, batch)
    assert float((loss.total - plain.total).detach() / loss.count) == pytest.approx(0.5, abs=1e-4)


def test_muon_without_heads_orthogonalises_the_whole_projection(tiny):
    model = tiny()
    weight = model.layers[0].self_attn.q_proj.weight
    weight.grad = torch.randn(weight.shape, generator=torch.manual_seed(0))
    wanted = weight.detach() - 0.2 * 32**0.5 * orthogonalize(weight.grad[None].clone())[0]
    Muon(model, OptimizerConfig(lr=1, weight_decay=0, per_head=False)).step(1)
    torch.testing.assert_close(weight.detach(), wanted, atol=0.03, rtol=0)


def test_a_plug_in_optimiser_resumes_exactly(tiny, own_code, tmp_path):
    def learner():
        return Learner(tiny(), OptimizerConfig(lr=0.05, plug_in="lab:Whitened"), 4, Compute())

    unbroken, resumed = learner(), learner()
    for step in range(4):
        if step == 2:
            unbroken.save(tmp_path)
            resumed.restore(tmp_path)
        for one in (unbroken, resumed)[: 1 + step // 2]:
            one.step(NextToken(), text(step))
    assert {state["step"] for state in resumed.optimizer.muon.own.state.values()} == {4}
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("change", [ROTARY, {"attention": "lab:Shift", "mlp": "lab:Squared"}])
def test_a_foreign_part_is_saved_under_a_model_type_of_its_own(tiny, own_code, tmp_path, change):
    model, tokens, folder = tiny(**change), torch.tensor([[1, 2, 3, 4]]), tmp_path / "model"
    checkpoint.save(model, folder)
    checkpoint.convert(folder, tmp_path / "exported")
    config = json.loads((tmp_path / "exported" / "config.json").read_text())
    assert config["model_type"] == "k3_variant"
    assert not {"architectures", "auto_map"} & config.keys()
    assert torch.equal(checkpoint.load(tmp_path / "exported").logits(tokens), model.logits(tokens))


def test_the_card_names_what_was_switched_off(tiny, tmp_path):
    checkpoint.save(tiny(block_size=None, situ=None), tmp_path)
    write_card(tmp_path, "mine", ())
    card = (tmp_path / "README.md").read_text()
    assert "A variant of Kimi K3 (it has no AttnRes, SwiGLU in place of SiTU-GLU)" in card
    assert not tiny().config.departures


def test_a_checkpoint_cannot_bring_its_own_code(tiny, own_code, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    checkpoint.save(tiny(mlp="lab:Squared"), folder)
    shutil.copy(own_code, folder / "bundled.py")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("lab:", "bundled:"))
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(UserError, match="runs no code from there"):
        checkpoint.load(folder)


@pytest.mark.parametrize(
    ("key", "first"),
    [
        ("model.attention", "pretrain-1"),
        ("model.mlp", "sft"),
        ("pretrain.objective", "pretrain-1"),
        ("sft.optimizer.plug_in", "sft"),
    ],
)
def test_a_plug_ins_source_is_in_the_key(own_code, key, first):
    recipe = load_recipe("smoke", [f"{key}=lab:Shift"])

    def sources():
        steps = (KeyedStage.of(stages(recipe)[name], recipe, "fp32") for name in ("pack", first))
        return [step.identity().source for step in steps]

    before = sources()
    own_code.write_text(own_code.read_text().replace("2 * nats", "3 * nats"))
    assert sources() == before, "the plug-in does not reach that function"
    own_code.write_text(own_code.read_text().replace("x.roll(1, 0)", "x.roll(2, 0)"))
    assert [a == b for a, b in zip(before, sources(), strict=True)] == [True, False]


def test_a_wrong_plug_in_is_named_with_its_key(own_code, tiny):
    with pytest.raises(UserError, match=r"sft\.objective: cannot import lab:absent"):
        require_plug_ins(load_recipe("smoke", ["sft.objective=lab:absent"]))
    with pytest.raises(UserError, match=r"--set model\.mlp=lab\.py.*package\.module:name"):
        load_recipe("smoke", ["model.mlp=lab.py"])
    with pytest.raises(UserError, match=r"model\.mlp: lab:doubled is not a subclass"):
        tiny(mlp="lab:doubled")
