import pytest
import torch
from torch.nn import functional as F

from k3.checkpoint import load, save
from k3.config.model import LoRAConfig, ModelConfig
from k3.config.optimizer import OptimizerConfig
from k3.errors import UserError
from k3.model import K3, Cache, Quantization
from k3.model import moe as packed
from k3.model.initialize import initialize
from k3.model.lora import add_lora, merge_lora
from k3.records.batch import Batch
from k3.train.muon import Muon

CONFIG = ModelConfig(
    vocab_size=300,
    width=32,
    layers=2,
    dense_hidden=48,
    block_size=1,
    mtp=False,
    kda={"heads": 2, "head_dim": 16},
    mla={"heads": 2, "kv_rank": 16, "key_dim": 8, "shared_key_dim": 4, "value_dim": 8},
    moe={"experts": 8, "chosen": 2, "shared": 1, "hidden": 64, "latent": 32},
)
TOKENS = torch.randint(0, 300, (2, 17), generator=torch.Generator().manual_seed(0))
QAT = Quantization(weights=True, activations=True)
BASES = pytest.mark.parametrize("quantize_base", [False, True], ids=["lora", "qlora"])
PRECISIONS = pytest.mark.parametrize("precision", [Quantization(), QAT], ids=["fp32", "qat"])


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(packed, "PIECE_WEIGHTS", 3 * 32 * 64)


def plain(precision=Quantization(), config=CONFIG):  # noqa: B008
    model = K3(config)
    initialize(model, 0)
    model.quantize(precision)
    return model


def tuned(precision=Quantization(), **options):  # noqa: B008
    model = plain(precision)
    add_lora(model, LoRAConfig(rank=4, alpha=8, **options), seed=0)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_b"):
            parameter.data.normal_(0, 0.05, generator=generator)
    return model


def loss(model):
    return F.cross_entropy(model.logits(TOKENS[:, :-1]).flatten(0, 1), TOKENS[:, 1:].flatten())


@BASES
def test_fresh_adapters_change_nothing(quantize_base):
    model = plain(QAT)
    add_lora(model, LoRAConfig(quantize_base=quantize_base), seed=0)
    assert torch.equal(model.logits(TOKENS), plain(QAT).logits(TOKENS))


@BASES
@PRECISIONS
def test_training_moves_every_adapter_and_nothing_else(quantize_base, precision):
    model = plain(precision)
    add_lora(model, LoRAConfig(rank=4, alpha=4, quantize_base=quantize_base), seed=0)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer, first = Muon(model, OptimizerConfig(lr=0.03, weight_decay=0)), loss(model)
    for _ in range(15):
        model.zero_grad()
        loss(model).backward()
        optimizer.step(0.03)
    assert loss(model) < first - 1
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, before[name]) != ("lora_" in name), name


@BASES
@PRECISIONS
def test_gradients_follow_from_those_of_the_merged_weights(quantize_base, precision, tmp_path):
    model, whole = (tuned(precision, quantize_base=quantize_base) for _ in range(2))
    merge_lora(whole)
    save(whole, tmp_path)
    whole = load(tmp_path)
    (loss(model) + loss(whole)).backward()
    for name, adapter in model.named_modules():
        if name.endswith(".adapter"):
            gradient = 2 * whole.get_parameter(name.replace(".adapter", ".weight")).grad
            torch.testing.assert_close(adapter.lora_a.grad, adapter.lora_b.mT @ gradient)
            torch.testing.assert_close(adapter.lora_b.grad, gradient @ adapter.lora_a.mT)


@BASES
def test_merging_leaves_a_plain_model_with_the_same_logits(quantize_base):
    model = tuned(quantize_base=quantize_base)
    trained = model.logits(TOKENS)
    merge_lora(model)
    assert model.state_dict().keys() == plain().state_dict().keys()
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.logits(TOKENS), trained)
    assert (trained - plain().logits(TOKENS)).abs().max() > 0.1


@BASES
def test_under_qat_the_packed_release_has_the_experts_that_were_trained(quantize_base, tmp_path):
    model = tuned(QAT, quantize_base=quantize_base, targets=["experts"])
    trained = model.logits(TOKENS)
    with model.frozen():
        assert torch.equal(model.logits(TOKENS), trained)
    save(model, tmp_path)
    assert torch.equal(load(tmp_path).logits(TOKENS), trained)
    assert torch.equal(model.logits(TOKENS), trained)
    merge_lora(model)
    save(model, tmp_path, packed=True)
    assert torch.equal(load(tmp_path).logits(TOKENS), trained)
    assert not torch.allclose(trained, plain(QAT).logits(TOKENS))


@torch.no_grad()
def test_cached_decoding_sees_the_adapters():
    model = tuned(quantize_base=True)
    cache, steps = Cache(2, model.device), []
    for tokens in TOKENS.split([14, 1, 1, 1], dim=1):
        batch = Batch.of(tokens.tolist())
        hidden = model(batch, cache.extend(batch.cu_seqlens)).hidden
        steps.append(model.lm_head(hidden).view(*tokens.shape, -1))
    torch.testing.assert_close(torch.cat(steps, 1), model.logits(TOKENS))


def test_scaling_rows_scales_the_adapter_too():
    projection = tuned().layers[1].self_attn.q_proj
    x, factors = torch.randn(3, 32), torch.rand(24)
    expected = projection(x) * factors
    projection.scale_rows(factors)
    torch.testing.assert_close(projection(x), expected)


@pytest.mark.parametrize(("quantize_base", "kept"), [(False, True), (True, False)])
def test_qlora_keeps_no_unpacked_expert_for_the_backward_pass(quantize_base, kept):
    model, shapes = tuned(QAT, quantize_base=quantize_base), set()

    def note(tensor):
        shapes.add(tensor.shape[1:])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(model)
    assert ((64, 32) in shapes) == kept


def test_targets_choose_the_modules():
    names = [n for n, p in tuned(targets=["mlp"]).named_parameters() if n.endswith("lora_a")]
    assert {name.split(".")[-3] for name in names} == {
        *("gate_proj", "up_proj", "down_proj", "routed_expert_down_proj", "routed_expert_up_proj")
    }
    dense = plain(config=CONFIG.model_copy(update={"dense_layers": 2}))
    with pytest.raises(UserError, match=r"lora\.targets"):
        add_lora(dense, LoRAConfig(targets=["experts"]), seed=0)
