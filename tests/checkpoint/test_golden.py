"""Against what Moonshot's own modelling code returns for small checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file

from k3.checkpoint import convert, load, read_config, save
from k3.config.load import load_recipe
from k3.model import Cache, Quantization
from k3.records.batch import Batch, Images

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def golden(shared):
    def golden(name, **options):
        folder = shared / "golden"
        return load(folder / name, **options), load_file(folder / f"{name}.expected.safetensors")

    return golden


def assert_agrees(ours, theirs):
    print(f"largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def decode(model, tokens, prompt, images=None):
    """Logits of tokens: [batch, time]: the prompt at once, then a token at a time."""
    cache, logits = Cache(len(tokens), model.device), []
    for step in [tokens[:, :prompt], *tokens[:, prompt:].split(1, dim=1)]:
        batch = Batch.of(step.tolist(), None if logits else images)
        hidden = model(batch, cache.extend(batch.cu_seqlens)).hidden
        logits.append(model.lm_head(hidden).view(*step.shape, -1))
    return torch.cat(logits, dim=1)


def stored(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


@pytest.mark.parametrize(("name", "packed"), [("text", False), ("full", False), ("full", True)])
def test_full_pass(golden, name, packed):
    model, expected = golden(name, keep_packed=packed)
    assert model.precision == Quantization(weights=False, activations=False)
    assert_agrees(model.logits(expected["input_ids"]), expected["logits"])


@pytest.mark.parametrize("name", ["text", "full"])
def test_cached_decoding(golden, name):
    model, expected = golden(name)
    assert_agrees(decode(model, expected["input_ids"], 5), expected["logits"])


def test_features_of_pictures_and_a_clip(golden):
    model, expected = golden("full")
    patches = model.vision_tower(expected["pixel_values"], expected["grid_thws"].tolist())
    assert_agrees(model.mm_projector(patches), expected["image_features"])


def test_full_pass_with_pictures(golden):
    model, expected = golden("full")
    inputs = (expected[key] for key in ("image_input_ids", "pixel_values", "grid_thws"))
    assert_agrees(model.logits(*inputs), expected["image_logits"])


def test_cached_decoding_after_pictures(golden):
    model, expected = golden("full")
    ids, grids = expected["image_input_ids"][0], expected["grid_thws"]
    repeats = torch.ones_like(ids)
    repeats[ids == model.config.placeholder] = grids[:, 1] * grids[:, 2] // 4
    tokens = ids.repeat_interleave(repeats)
    prompt = int((tokens == model.config.placeholder).nonzero().max()) + 1
    assert prompt < len(tokens)
    images = Images(expected["pixel_values"], grids.tolist())
    assert_agrees(decode(model, tokens[None], prompt, images), expected["image_logits"])


@pytest.mark.parametrize("name", ["text", "full"])
def test_we_write_the_official_names_shapes_and_options(shared, tmp_path, name):
    source = shared / "golden" / name
    save(load(source), tmp_path, packed=name == "full")
    ours, theirs = stored(tmp_path), stored(source)
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert key.endswith("A_log") or ours[key].shape == theirs[key].shape

    def compare(ours, theirs):
        for key, value in theirs.items():
            if isinstance(value, dict) and value:
                compare(ours[key], value)
            elif value and key not in unsaid:
                assert ours[key] == value, key

    unsaid = {"dtype", "initializer_range", "use_cache", "observer", "_attn_implementation"}
    compare(*(json.loads((folder / "config.json").read_text()) for folder in (tmp_path, source)))


def test_conversion_keeps_every_stored_bit(shared, tmp_path):
    convert(shared / "golden/full", tmp_path, shard_bytes=100_000)
    ours = stored(tmp_path)
    for name, theirs in stored(shared / "golden/full").items():
        assert ours[name].dtype == theirs.dtype
        assert torch.equal(ours[name], theirs[:3] if name.endswith("A_log") else theirs)


def test_the_full_size_recipe_is_the_released_model_with_an_mtp_layer(shared, tmp_path):
    (tmp_path / "config.json").write_bytes((shared / "golden/k3-config.json").read_bytes())
    released = read_config(tmp_path)
    assert not released.mtp
    assert released.model_copy(update={"mtp": True}) == load_recipe("k3-2.8t").model
