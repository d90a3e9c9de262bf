import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from k3 import auto_classes
from k3.checkpoint import load, save
from k3.errors import UserError
from k3.model import Quantization

PAD, IMAGE = 299, 65
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}


@pytest.fixture
def release(build, tmp_path):
    """Our model, and what the plain call makes of its packed checkpoint."""

    def release(**changes):
        model = build(**changes)
        model.quantize(Quantization(weights=True, activations=True))
        save(model, tmp_path, packed=True)
        auto_classes.install()
        return model, AutoModelForCausalLM.from_pretrained(tmp_path)

    return release


def continuation(model, prompt, *images):
    """Greedy, with a full pass for each token."""
    tokens = list(prompt)
    for _ in range(GREEDY["max_new_tokens"]):
        tokens.append(int(model.logits(torch.tensor([tokens]), *images)[0, -1].argmax()))
    return tokens[len(prompt) :]


def left_padded(prompts):
    longest = max(map(len, prompts))
    input_ids = torch.tensor([[PAD] * (longest - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


@pytest.mark.parametrize("sighted", [False, True])
def test_logits_and_loss_are_ours(release, tokens, sighted):
    model, adapter = release(sighted=sighted)
    output, logits = adapter(tokens, labels=tokens), model.logits(tokens)
    torch.testing.assert_close(output.logits, logits)
    torch.testing.assert_close(output.loss, F.cross_entropy(logits[:, :-1].mT, tokens[:, 1:]))
    assert adapter.generation_config.eos_token_id == 46


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_left_padded_batch_continues_as_each_prompt_alone(release, use_cache):
    model, adapter = release()
    prompts, passes = [[1, 2, 3, 4, 5, 6, 7], [8], [9, 10, 11]], []
    adapter.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0].tokens)))
    generated = adapter.generate(**left_padded(prompts), use_cache=use_cache, **GREEDY)
    assert generated[:, 7:].tolist() == [continuation(model, prompt) for prompt in prompts]
    assert passes[-1] == (3 if use_cache else 11 + 3 * 5)


def test_generation_reads_each_rows_images(release):
    model, adapter = release(sighted=True)
    grids = torch.tensor([[1, 4, 4], [2, 2, 2], [1, 2, 4]])
    pixels = torch.randn(32, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    prompts = [[1, IMAGE, 2], [IMAGE, 3, 4, IMAGE, 5]]
    alone = [(pixels[:16], grids[:1]), (pixels[16:], grids[1:])]
    inputs = left_padded(prompts) | {"pixel_values": pixels, "grid_thws": grids}
    expected = [continuation(model, p, *own) for p, own in zip(prompts, alone, strict=True)]
    assert adapter.generate(**inputs, **GREEDY)[:, 5:].tolist() == expected

    nearly_greedy = GREEDY | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    twice = adapter.generate(**inputs, **nearly_greedy)[:, 5:].tolist()
    assert twice == [expected[0], expected[0], expected[1], expected[1]]


def test_beam_search_is_the_same_with_and_without_the_cache(release):
    _, adapter = release()
    inputs = left_padded([[1, 2, 3], [4]]) | GREEDY | {"num_beams": 3}
    assert torch.equal(adapter.generate(**inputs), adapter.generate(**inputs, use_cache=False))


def test_save_pretrained_writes_the_official_layout(release, tokens, tmp_path):
    model, adapter = release()
    adapter.save_pretrained(tmp_path / "again")
    assert torch.equal(load(tmp_path / "again").logits(tokens), model.logits(tokens))


def test_a_precision_that_is_not_offered_is_refused(release, tmp_path):
    release()
    with pytest.raises(UserError, match=r"not in torch\.float16"):
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)


@pytest.mark.parametrize("sighted", [False, True])
def test_bf16_halves_the_weights_and_stays_near_fp32(build, tokens, tmp_path, kernels, sighted):
    model = build(sighted=sighted)
    model.quantize(Quantization(weights=True))
    save(model, tmp_path)
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert half.dtype == torch.bfloat16
    assert half.get_memory_footprint() < 0.6 * 4 * half.num_parameters()
    images = {}
    if sighted:
        tokens[:, 3] = IMAGE
        grids = torch.tensor([[1, 2, 2]] * 2)
        images = {"pixel_values": torch.ones(8, 3, 14, 14), "grid_thws": grids}
    output, exact = half(tokens, labels=tokens, **images), model.logits(tokens, **images)
    errors = (output.logits - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 1e-4 < errors.median() < 0.03
    output.loss.backward()
    assert half.model.lm_head.weight.grad.dtype == torch.bfloat16
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    generated = half.generate(tokens[:, :3], **options)
    again = half(generated.sequences).logits[:, 2:-1].float()
    differences = torch.stack(generated.logits, 1) - again
    assert (differences.norm(dim=-1) / again.norm(dim=-1)).median() < 0.03


def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradients(release, tokens):
    _, adapter = release()

    def backward():
        kept = []
        adapter.train().zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = adapter(tokens, labels=tokens).loss
        loss.backward()
        return len(kept), {name: p.grad for name, p in adapter.named_parameters()}

    whole, wanted = backward()
    adapter.activation_checkpointing_enable()
    fewer, gradients = backward()
    assert adapter.is_gradient_checkpointing and fewer < whole / 4
    torch.testing.assert_close(gradients, wanted)
    adapter.activation_checkpointing_disable()
    assert backward()[0] == whole


WITHOUT_K3 = """
import sys
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(folder)
    except ValueError as error:
        assert "trust_remote_code=True" in str(error), error
    else:
        sys.exit(f"{folder} was taken for another model")
assert "k3" not in sys.modules
for folder in sys.argv[1:]:
    print(type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__)
"""
K3_FIRST = """
import sys
from k3 import auto_classes

auto_classes.install()
assert not {"torch", "transformers"} & sys.modules.keys()
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    print(type(AutoModelForCausalLM.from_pretrained(folder)).__name__)
"""


@pytest.mark.parametrize("program", [WITHOUT_K3, K3_FIRST], ids=["without k3", "k3 first"])
def test_a_fresh_process_gets_our_model_or_is_told_how(build, tmp_path, monkeypatch, program):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    # With SwiGLU, nothing else would stop the library's Kimi Linear from taking this one.
    save(build(situ=None), tmp_path / "text")
    save(build(sighted=True), tmp_path / "vision")
    command = [sys.executable, "-c", program, tmp_path / "text", tmp_path / "vision"]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert printed.endswith("K3ForCausalLM\nK3ForConditionalGeneration\n")
