"""The adapter against vLLM itself. test_vllm_on_cpu.py runs these, in a process that has it."""

import copy
from functools import partial

import pytest
import torch

from k3 import checkpoint
from k3.checkpoint import stream
from k3.config.compute import Compute
from k3.config.model import LoRAConfig
from k3.infer import vllm_instance
from k3.infer.engine import Request, Sampling
from k3.infer.site import open_engine, open_served
from k3.infer.vllm import VLLMEngine, reusing_engines
from k3.model import Quantization, eagle
from k3.model.lora import add_lora
from k3.model.parallel.mesh import Mesh
from k3.pipeline.ranks import call_on_ranks
from k3.records.batch import Example
from k3.rl.driver import OnPolicy
from k3.train import loading
from tests.infer import test_contract as contract
from tests.infer.real_vllm.learn import learn

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = {"name": "vllm", "cache_tokens": 4096, "kv_cache_mb": 256, "vllm": {"context": 4096}}
SITE = Compute(max_sequences=3, engine=ENGINE)
WIDE = {"hidden_size": 128}
"""vLLM's attention on a CPU takes heads of 32 or more."""
FOR_K3 = ("picture", "packed_release")


@pytest.fixture(scope="class")
def smol():
    """An engine, which a test may replace, its weights as published, and others."""
    reference = checkpoint.load(SMOL)
    other, generator = copy.deepcopy(reference), torch.Generator().manual_seed(0)
    for weight in other.parameters():
        weight.data *= 1 + 0.05 * torch.randn(weight.shape[-1], generator=generator)
    with reusing_engines():
        subject = contract.Subject(
            open_engine(copy.deepcopy(reference), SITE), reference, other, 1e-4
        )
        yield subject
        subject.engine.close()


class TestContract:
    @pytest.fixture
    def subject(self, smol):
        if smol.engine.version:
            smol.engine.close()
            smol.engine.model.load_state_dict(smol.reference.state_dict())
            smol.engine = open_engine(smol.engine.model, SITE)
        return smol


for name in vars(contract):
    if name.startswith("test_") and not any(word in name for word in FOR_K3):
        setattr(TestContract, name, staticmethod(getattr(contract, name)))


def assert_samples_from(engine, model):
    subject, request = contract.Subject(engine, model, model, 1e-4), Request([5, 6, 7] * 50, 4)
    subject.check(request, *engine.generate([request], Sampling(contract.NEVER, 1.3)), 1.3)


def train_a_little(model):
    for weight in model.changing_state().values():
        weight.data += 0.02 * torch.randn_like(weight)


@pytest.fixture
def buckets(monkeypatch):
    """The names in each bucket that is sent. They are so small that they split a layer."""
    seen, send = [], vllm_instance.Instance._send
    monkeypatch.setattr(vllm_instance, "BUCKET_BYTES", 2**16)
    monkeypatch.setattr(
        vllm_instance.Instance, "_send", lambda own, b: seen.append(list(b)) or send(own, b)
    )
    return seen


@pytest.mark.parametrize("rounds", [False, True], ids=["alone", "merged under QAT"])
def test_adapters_reach_vllm(published, buckets, rounds):
    model = checkpoint.load(published(**WIDE))
    add_lora(model, LoRAConfig(rank=4, alpha=8), seed=0)
    model.quantize(Quantization(weights=rounds))
    train_a_little(model)
    engine = open_engine(model, SITE)
    assert_samples_from(engine, model)
    buckets.clear()
    train_a_little(model)
    engine.load_weights(model)
    assert_samples_from(engine, model)
    assert bool(buckets) == rounds
    engine.close()


def test_a_served_folder_is_read_by_vllm_itself(published, buckets):
    engine = open_served(published(**WIDE), SITE)
    assert_samples_from(engine, checkpoint.load(published(**WIDE)))
    assert not buckets
    engine.close()


def test_a_sampler_needs_only_the_config_and_a_stream(published, buckets, tmp_path):
    model = checkpoint.load(folder := published(**WIDE))
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    engine = VLLMEngine(tmp_path, SITE, awaits=Quantization())
    with pytest.raises(RuntimeError, match="no weights yet"):
        engine.submit(Request([5], 1), Sampling(2))
    engine.load_weights(stream.tensors(model))
    assert_samples_from(engine, model)
    assert len(buckets) > 4
    engine.close()


def test_vllm_guesses_with_an_eagle_draft_and_takes_new_weights_beside_it(published):
    model = checkpoint.load(published(**WIDE))
    model.draft = eagle.Eagle(eagle.EagleShape(128, 384, 200, model.tap_layers, 2048))
    model.draft.initialize(torch.arange(200), *[model.embed_tokens.weight[:200]] * 2, seed=0)
    engine = open_engine(model, SITE, draft_tokens=2)
    train_a_little(model)
    engine.load_weights(model)
    assert_samples_from(engine, model)
    engine.close()


def test_rl_trains_on_what_vllm_samples_from_the_newest_weights(tmp_path, monkeypatch):
    steps, step = [], OnPolicy.step
    monkeypatch.setattr(OnPolicy, "step", lambda *own: steps.append(step(*own)) or steps[-1])
    learn(tmp_path, steps=2, samples=4, until="rl-reply")
    assert steps[0]["trained_tokens"] > 0 and steps[1]["kl_from_start"] > 1e-3
    assert max(own["log_prob_gap"] for own in steps) < 1e-3


def sample_on_ranks(folders, site):
    """For each model and rank, its completions, each with its score by the ranks' shards."""
    world, found = Mesh.of(site.parallel).world, []
    with reusing_engines():
        for turn, folder in enumerate(folders):
            engine = open_engine(loading.frozen(folder, site), site)
            # One rank has three requests, and pauses the longest; the other has one, then none.
            lengths = (3, 2, 900) if world.rank == turn else (5,) * (1 - turn)
            requests = [Request([5, 6, world.rank, length % 50], length) for length in lengths]
            done = engine.generate(requests, Sampling(contract.NEVER, 1.3, pause_at=0.6))
            pairs = zip(requests, done, strict=True)
            scores = engine.score([Example([*r.tokens, *c.tokens]) for r, c in pairs], 1.3)
            found += world.gather(list(zip(requests, done, scores, strict=True)))
            engine.close()
    return found


def test_two_ranks_with_shards_share_one_vllm_that_splits_tensors_and_experts(
    published, monkeypatch
):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    folders = [published("granitemoe", seed=seed, **WIDE) for seed in (0, 1)]
    spread = {"context": 1024, "tensor_parallel": 2, "expert_parallel": True}
    site = Compute(parallel={"data": 2, "zero": 3}, engine=ENGINE | {"vllm": spread}, threads=1)
    found = call_on_ranks(site, partial(sample_on_ranks, folders, site))
    finishes = [[completion.finish for _, completion, _ in own] for own in found]
    assert finishes == [["length", "length", "paused"], ["length"], [], finishes[0]]
    for index, own in enumerate(found):
        model = checkpoint.load(folders[index // 2])
        for request, completion, score in own:
            contract.Subject(None, model, model, 1e-4).check(request, completion, 1.3)
            assert completion.log_probs == pytest.approx(score[3:], abs=1e-4)
