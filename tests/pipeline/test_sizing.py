"""The planner's figures, against real models at work and against sums done by hand."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import k3
from k3 import checkpoint
from k3.cli.main import main
from k3.config import load_recipe, load_site
from k3.config.compute import Compute, ParallelConfig
from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.site import Hardware
from k3.errors import UserError
from k3.model import K3
from k3.model.device import computes_in_bf16
from k3.model.initialize import initialize
from k3.model.parallel.pipeline import programs
from k3.pipeline.checks import starting_model
from k3.pipeline.graph import workloads
from k3.pipeline.sizing.estimate import StageEstimate, Start
from k3.pipeline.sizing.k3 import K3Sizing, _in_flight
from k3.pipeline.sizing.memory import memory
from k3.pipeline.sizing.proposals import propose
from k3.pipeline.sizing.published import PublishedSizing
from k3.pipeline.sizing.workload import TokenSplit, Workload
from k3.records.batch import Batch, Example
from k3.train import Learner, loading
from k3.train.next_token import NextToken

SHAPE = load_recipe(
    "smoke", ["model.vision=null", "model.mtp=false", "pretrain.batch_pictures=0"]
).model
LOAD = Workload(longest=128, trains="all", steps=1, tokens=1024)
EXAMPLES = [Example(np.arange(n, n + 129), np.ones(128, np.float32)) for n in range(8)]


def saved_for_backward(model):
    """The bytes that autograd keeps of a forward pass, besides the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = NextToken()(model.train(), Batch.pack(EXAMPLES))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert loss
    return sum(size for address, size in storages.items() if address not in weights)


def optimizer_bytes(model, name, folder):
    learner = Learner(model, OptimizerConfig(name=name, lr=1e-3), 2, Compute())
    learner.step(NextToken(), EXAMPLES)
    learner.save(folder)
    [file] = folder.glob("optimizer-*.safetensors")
    return sum(tensor.nbytes for tensor in load_file(file).values())


def test_k3_is_planned_the_bytes_that_it_holds_in_training(tmp_path):
    model, sizing = K3(SHAPE), K3Sizing(SHAPE)
    initialize(model, 0)
    at_step, backward = sizing.training(LOAD, Compute())
    assert at_step.weights == at_step.gradients == sum(w.nbytes for w in model.parameters())
    assert backward.activations == pytest.approx(saved_for_backward(model), rel=0.15)
    assert at_step.optimizer == pytest.approx(optimizer_bytes(model, "muon", tmp_path), rel=0.02)


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_a_published_model_is_planned_the_bytes_that_it_holds(published, architecture, tmp_path):
    folder = published(architecture, hidden_size=128, intermediate_size=352, num_hidden_layers=4)
    model, load = k3.load(folder), replace(LOAD, adamw=True)
    planned, backward = PublishedSizing(folder).training(load, Compute())
    model.requires_grad_()
    assert planned.weights == planned.gradients == sum(w.nbytes for w in model.parameters())
    assert backward.activations == pytest.approx(saved_for_backward(model), rel=0.15)
    assert planned.optimizer == pytest.approx(optimizer_bytes(model, "adamw", tmp_path), rel=0.02)


def test_a_published_model_s_cache_is_planned_as_transformers_fills_it(published):
    from transformers import AutoModelForCausalLM

    output = AutoModelForCausalLM.from_pretrained(published())(torch.zeros(3, 40, dtype=torch.long))
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in output.past_key_values.layers)
    load = Workload(longest=40, sampled=120, sequences=3, copies=1)
    assert memory(PublishedSizing(published()), load, Compute(), 0).sampling == held


@pytest.mark.parametrize(("pipeline", "virtual"), [(1, 1), (2, 1), (2, 2), (3, 1)])
def test_the_ranks_of_a_pipeline_hold_every_weight_once(pipeline, virtual):
    parallel = ParallelConfig(pipeline=pipeline, virtual_stages=virtual)
    holdings = K3Sizing(SHAPE).shape.holdings(parallel)
    assert sorted(layer for held in holdings for layer in held.layers) == [0, 1, 2, 3]
    whole = sum(weight.numel() for weight in K3(SHAPE).parameters())
    assert sum(held.count.total for held in holdings) == whole


@pytest.mark.parametrize(
    ("ranks", "virtual", "batches"), [(4, 1, 9), (4, 2, 16), (3, 3, 12), (4, 2, 3)]
)
def test_the_visits_in_flight_are_those_of_the_pipeline_s_schedule(ranks, virtual, batches):
    for position, program in enumerate(programs(ranks, virtual, batches, 0)):
        waiting, seen = np.zeros(virtual, int), []
        for action, work in program:
            if action == "compute":
                waiting[work.stage // ranks] += -1 if work.backward else 1
                seen.append(waiting.copy())
        planned = np.array([*_in_flight(ranks, virtual, position, batches)])
        for sizes in product((1, 5), repeat=virtual):
            assert (planned @ sizes).max() == (np.array(seen) @ sizes).max()


def test_micro_batches_hold_a_step_s_tokens_and_cut_no_sequence():
    for data, context, most, longest in product((1, 2, 8), (1, 2), (64, 512, 4096), (32, 1024)):
        compute = Compute(micro_batch_tokens=most, parallel={"data": data, "context": context})
        split = TokenSplit.of(Workload(longest, "all", 1, 8192), compute)
        assert split.batches * split.tokens * data * context == 8192
        assert longest <= split.tokens * context <= max(longest, most)


def test_data_parallel_traffic_is_that_of_a_ring_all_reduce(published):
    compute = Compute(parallel={"data": 4})
    for sizing, model in (
        (K3Sizing(SHAPE), K3(SHAPE)),
        (PublishedSizing(published()), k3.load(published())),
    ):
        ring = 2 * sum(weight.nbytes for weight in model.parameters()) * 3 / 4
        assert sizing.traffic(LOAD, compute).total == pytest.approx(ring, abs=1)


def test_a_step_s_time_follows_from_the_products_that_pytorch_counts(published):
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    folder = published(hidden_size=128, intermediate_size=352, num_hidden_layers=4)
    tokens = torch.zeros(8, 128, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss.backward()
    seconds = PublishedSizing(folder).step(LOAD, Compute(), Hardware(training_share=0.5), 1e9).total
    assert seconds == pytest.approx(counter.get_total_flops() / 0.5e9, rel=0.15)


def test_a_proposed_mesh_fits_and_half_of_its_devices_would_not():
    def estimate(**compute):
        hardware = {"memory": "16G", "tflops": 100}
        site = load_site(json.dumps({"extends": "gpu", "hardware": hardware, "compute": compute}))
        return StageEstimate(recipe, Start(recipe.model), site, ["pretrain-1"], 1e14)

    recipe = load_recipe("one-node", files_must_exist=False)
    assert "pretrain-1 needs" in estimate().misfit()
    proposal = propose(estimate())["pretrain-1"]
    assert estimate(**proposal.model_dump(mode="json")).misfit() is None
    ranks = proposal.parallel.ranks
    assert propose(estimate(parallel={"data": ranks // 2}))["pretrain-1"].parallel.ranks == ranks
    assert ranks * 16e9 > 12 * estimate().model.parameters["total"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("qat", "packed"), [(False, False), (True, False), (True, True)])
def test_lora_is_planned_the_weights_that_it_loads(tmp_path, precision, qat, packed):
    compute, lora = Compute(precision=precision), LoRAConfig(rank=4, quantize_base=packed)
    if precision == "bf16" and not computes_in_bf16(compute):
        pytest.skip("this processor has no bf16 products")
    initialize(model := K3(SHAPE), 0)
    checkpoint.save(model, tmp_path)
    model = loading.stored(tmp_path, compute, 0, qat=qat, lora=lora)
    load = replace(LOAD, trains="adapters", lora=lora, qat=qat)
    at_step, _ = K3Sizing(SHAPE).training(load, compute)
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert at_step.weights == pytest.approx(held, rel=0.005)
    assert at_step.gradients == sum(w.nbytes for w in model.parameters() if w.requires_grad)


def planned(capsys, *arguments):
    main(["plan", *arguments, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("name", "most"), [("k3-2.8t", 2**16), ("k3-2.8t-lora", 128)])
def test_every_stage_of_the_full_k3_fits_once_the_proposals_are_pasted(
    name, most, capsys, tmp_path, monkeypatch
):
    def offline(name):
        raise UserError(f"{name}: the Hub cannot be reached")

    monkeypatch.setattr("k3.checkpoint.hub.pin", offline)
    plan, recipe = planned(capsys, name), load_recipe(name, files_must_exist=False)
    proposed = [stage for proposal in plan["proposals"] for stage in proposal["stages"]]
    assert plan["fits"] is False and sorted(proposed) == sorted(workloads(recipe))

    (tmp_path / "site.yaml").write_text(plan["site_yaml"])
    site, start = load_site(tmp_path / "site.yaml"), starting_model(recipe, None)
    estimate = StageEstimate(recipe, start, site, proposed, None)
    assert estimate.misfit() is None
    for proposal in plan["proposals"]:
        for stage in proposal["stages"]:
            need, compute = estimate.needs[stage], estimate.sites[stage].compute
            assert need.fits and need.devices == proposal["devices"] <= most
            # However they are spread, the devices must hold the experts in MXFP4.
            assert need.devices * need.memory.total > plan["parameters"]["total"] / 2
            assert compute.engine.vllm.objection(compute.parallel) is None


def test_a_stage_that_fits_the_site_is_proposed_nothing_new(capsys):
    plan = planned(capsys, "smoke")
    [proposal] = plan["proposals"]
    assert plan["site_yaml"] is None and plan["proposal"] == proposal
    assert load_site("{" + proposal["yaml"] + "}").compute == Compute()


def test_the_terminal_ends_with_entries_that_make_the_run_fit(capsys, tmp_path):
    site = "extends: gpu\nhardware: {memory: 16G, tflops: 100}\n"
    arguments = ["one-node", "--site", str(tmp_path / "site.yaml"), "--until", "pretrain-2"]
    (tmp_path / "site.yaml").write_text(site)
    main(["plan", *arguments])
    table, _, entries = capsys.readouterr().out.partition("# For the site's file:")
    assert "too large" in table
    (tmp_path / "site.yaml").write_text(site + entries)
    assert planned(capsys, *arguments)["fits"]
