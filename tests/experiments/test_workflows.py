"""The three workflows, with real stages at the smallest size."""

import json
from random import Random
from types import SimpleNamespace

import pytest
import torch

from k3 import checkpoint
from k3.cli.main import main
from k3.lineage.tracker import connect
from k3.pipeline.graph import AverageSettings
from k3.pipeline.models import find_run
from k3.pipeline.stages import average
from k3.records.store import Store

SPECIALISTS = [
    f"rl-{domain}-{effort}"
    for domain in ("general", "agent", "coding")
    for effort in ("max", "high", "low")
]

WORDS = ("the", "whale", "ship", "sea", "and", "white", "sails", "under", "a", "grey", "sky")


@pytest.fixture(scope="module")
def lab(tmp_path_factory, mlflow_uri):
    """A store that all tests share, so that the corpus and the tokenizer are made once."""
    folder, rng = tmp_path_factory.mktemp("lab"), Random(0)
    texts = (
        " ".join(f"{rng.choice(WORDS)}{rng.randrange(30)}" for _ in range(80)) for _ in range(60)
    )
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    ladder = {effort: {"steps": 1} for effort in ("max", "high", "low")}
    recipe = {
        "extends": "pico",
        "model": {"vocab_size": 600, "width": 32, "layers": 2},
        "data": {"text": str(folder / "text.jsonl"), "drills": 1},
        "pretrain": {"phases": [{"context": 32, "steps": 6}] * 4, "batch_tokens": 128},
        "tasks": {"coding": {"envs": [{"name": "arithmetic"}]}},
        "sft": {"steps": 4, "validation_problems": 1},
        "budgets": {"problems": 2, "samples": 1},
        "rl": {"problems": 2, "samples": 2} | dict.fromkeys(("general", "agent", "coding"), ladder),
        "distill": {"steps": 1, "problems": {"low": 1, "high": 1, "max": 1}},
    }
    return (
        recipe,
        Store(str(folder / "store")),
        {"store": str(folder / "store"), "mlflow": mlflow_uri},
    )


@pytest.fixture
def k3(lab, capsys):
    recipe, _, site = lab

    def run(command, *words, **keys):
        measures = {"text_bytes": 2000, "problems": 2}
        experiment = {"name": "lab", "recipe": recipe, "seeds": 1, "measures": measures} | keys
        subject = recipe if command == "sweep" else experiment
        main([command, json.dumps(subject), *words, "--site", json.dumps(site), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_a_sweep_shares_stages_and_a_second_one_runs_nothing(k3, lab):
    _, store, site = lab
    words = ("--over", "pretrain.optimizer.lr=1e-5,2e-2", "--seeds", "2", "--until", "pretrain-1")
    found = k3("sweep", *words)
    slow, fast = found["rows"]
    assert len({trial["model"] for row in (slow, fast) for trial in row["trials"]}) == 4
    assert fast["differences"]["bits_per_byte"]["value"] < 0
    last = find_run(store)
    assert [name for name, o in last.outcomes.items() if not o.cached] == ["pretrain-1", "score"]
    tags = connect(site["mlflow"]).get_run(last.mlflow_run_id).data.tags
    assert (tags["k3.study"], tags["k3.seed"]) == (found["id"], "1")

    assert k3("sweep", *words)["rows"] == found["rows"]
    assert find_run(store).id == last.id


def test_own_code_trains_at_equal_compute_and_an_edit_trains_it_again(k3, own_code):
    own = {
        "model": {"attention": "lab:Shift", "mlp": "lab:Squared"},
        "pretrain": {"objective": "lab:doubled", "optimizer": {"plug_in": "lab:Whitened"}},
    }
    wild = {"recipe": {"pretrain": {"optimizer": {"lr": 1e30}}}}
    keys = {"until": "pretrain-1", "flops": 2e9, "arms": {"k3": {}, "own": {"recipe": own}}}
    k3_row, own_row, wild_row = k3("ablate", **keys | {"arms": keys["arms"] | {"wild": wild}})[
        "rows"
    ]
    assert own_row["active_parameters"] != k3_row["active_parameters"]
    assert [k3_row["flops"], own_row["flops"]] == pytest.approx([2e9, 2e9], rel=0.03)
    assert (wild_row["diverged"], wild_row["metrics"]) == (1, {})

    own_code.write_text(own_code.read_text().replace("2 * nats", "3 * nats"))
    again = [row["trials"][0]["model"] for row in k3("ablate", **keys)["rows"]]
    assert again[0] == k3_row["trials"][0]["model"]
    assert again[1] != own_row["trials"][0]["model"]


def test_scaling_fits_the_smaller_rungs_and_predicts_the_last(k3):
    rungs = [{"flops": flops} for flops in (4e8, 8e8, 1.6e9, 3.2e9)]
    found = k3("scaling", until="pretrain-1", rungs=rungs)
    losses = [row["metrics"]["bits_per_byte"]["value"] for row in found["rows"]]
    [law] = found["laws"]
    assert losses == sorted(losses, reverse=True)
    assert law["measured"] == losses[-1] and law["predicted"]["value"] < losses[-2]


def test_the_controls_of_rl_and_of_distillation_run(k3, lab):
    _, store, _ = lab
    arms = {name: {"until": name} for name in ("rl-agent-max", "more-sft", "average")}
    arms["rounded"] = {"until": "sft", "rounded": True, "recipe": {"sft": {"qat": False}}}
    arms["unrounded"] = arms["rounded"] | {"rounded": False}
    rows = k3("ablate", arms=arms, seeds_from="sft")["rows"]
    rl, more, mean, rounded, unrounded = (store.get(r["trials"][0]["model"]) for r in rows)
    assert rl.metrics["flops"] > 0 and more.config["config"]["conversations"] == {"agent": 18}
    assert more.parents["model"] == rl.parents["model"]
    assert set(mean.parents) == set(SPECIALISTS)
    assert rounded == unrounded
    assert rows[3]["metrics"]["demonstration_loss"] != rows[4]["metrics"]["demonstration_loss"]


def test_averaging_takes_the_mean_of_every_weight(tiny, tmp_path):
    models = {str(seed): tiny(seed) for seed in range(3)}
    for name, model in models.items():
        checkpoint.save(model, tmp_path / name)
    job = SimpleNamespace(parents={n: tmp_path / n for n in models}, out=tmp_path / "mean")
    average.run(job, AverageSettings())
    for name, weight in checkpoint.load(tmp_path / "mean").state_dict().items():
        wanted = torch.stack([model.state_dict()[name] for model in models.values()]).mean(0)
        torch.testing.assert_close(weight, wanted)
