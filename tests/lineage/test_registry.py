import hashlib
import json
import math
import re
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from urllib.parse import parse_qs

import mlflow
import pytest

from k3.errors import UserError
from k3.lineage.log import Log
from k3.lineage.outbox import Outbox, Release
from k3.lineage.registry import versions
from k3.lineage.sources import environment, public
from k3.lineage.tracker import connect
from k3.records.manifest import Identity, Manifest
from k3.records.store import Store, contents

SPECIALISTS = [
    f"rl-{domain}-{effort}"
    for domain in ("general", "agent", "coding")
    for effort in ("max", "high", "low")
]

ISHMAEL = hashlib.sha256(b"Call me Ishmael.").hexdigest()


def test_inputs_lead_from_the_version_through_nine_teachers_to_a_file_s_digest(whole):
    client = whole.client
    version = client.get_model_version_by_alias(whole.name, "champion")
    pending, runs = [version.run_id], {}
    while pending:
        run = client.get_run(pending.pop())
        if run.info.run_name not in runs:
            runs[run.info.run_name] = run
            models = (client.get_logged_model(m.model_id) for m in run.inputs.model_inputs)
            pending += (model.source_run_id for model in models)
    trained = {"sft", *(f"pretrain-{n}" for n in (1, 2, 3, 4)), *SPECIALISTS}
    assert set(runs) == trained | {"distill", "quantize", "draft", "release"}
    assert len(runs["distill"].inputs.model_inputs) == 10
    [tokens] = runs["pretrain-1"].inputs.dataset_inputs
    assert json.loads(tokens.dataset.source) == {"uri": whole.first.outcomes["pack"].path}

    data = whole.first.outcomes["data"].mlflow_run_id
    [corpus] = client.get_run(data).inputs.dataset_inputs
    assert json.loads(corpus.dataset.source) == {"uri": str(whole.corpus)}
    table = mlflow.artifacts.load_dict(f"{client.get_run(data).info.artifact_uri}/sources.json")
    assert table["data"] == [["corpus", "moby.txt", 16, ISHMAEL]]


def test_the_descriptions_links_reach_every_stage_from_the_release(whole):
    def linked(text):
        return set(re.findall(r"\(#/experiments/\d+/runs/(\w+)\)", text))

    version = whole.client.get_model_version(whole.name, "1")
    seen, pending = set(), {version.run_id}
    while pending:
        seen.add(run_id := pending.pop())
        pending |= linked(whole.client.get_run(run_id).data.tags["mlflow.note.content"]) - seen
    assert seen == {outcome.mlflow_run_id for outcome in whole.first.outcomes.values()}
    assert linked(version.description) == seen - {version.run_id}


def test_a_run_and_its_model_are_logged_though_metrics_are_not_finite(whole):
    run = whole.client.get_run(whole.first.outcomes["release"].mlflow_run_id)
    assert run.info.status == "FINISHED"
    assert (
        math.isnan(run.data.metrics["nan"]) and run.data.metrics["infinite"] >= sys.float_info.max
    )
    [output] = run.outputs.model_outputs
    model = whole.client.get_logged_model(output.model_id)
    assert {metric.key: metric.value for metric in model.metrics} == {"loss": 2.0}


def test_a_run_records_its_commit_and_its_libraries(whole, checkout):
    import torch

    run = whole.client.get_run(whole.first.outcomes["sft"].mlflow_run_id)
    listed = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/requirements.txt").splitlines()
    assert f"mlflow=={mlflow.__version__}" in listed
    assert any(line.startswith(f"torch=={torch.__version__.split('+')[0]}") for line in listed)
    if (checkout / ".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
        assert run.data.tags["mlflow.source.git.commit"] == head.strip() == environment().commit


def test_a_cached_stage_shares_the_model_and_links_to_the_run_with_its_curves(lab):
    made, found = (lab.run(until="pretrain-1").outcomes["pretrain-1"] for _ in range(2))
    first, second = (lab.client.get_run(outcome.mlflow_run_id) for outcome in (made, found))
    assert first.outputs.model_outputs[0].model_id == second.outputs.model_outputs[0].model_id
    note = second.data.tags["mlflow.note.content"]
    assert f"/runs/{made.mlflow_run_id})" in note
    assert f"/runs/{made.mlflow_run_id}/artifacts)" in note


def test_one_link_compares_the_specialists_curves(whole):
    note = whole.client.get_run(whole.first.mlflow_run_id).data.tags["mlflow.note.content"]
    query = parse_qs(re.search(r"\(#/metric\?(.*?)\)", note)[1])
    specialists = [o.mlflow_run_id for o in whole.first.outcomes.values() if o.name[:3] == "rl-"]
    assert json.loads(query["runs"][0]) == specialists and len(specialists) == 9


def test_a_release_without_gates_is_not_tagged_passed(whole):
    (version,) = whole.client.search_model_versions(f"name = '{whole.name}'")
    assert version.tags["k3.gates"] == "none" and "has no gates" in version.description


def test_a_path_stays_text_in_a_description_and_a_url_loses_its_secrets(lab):
    lab.corpus = lab.corpus.rename(lab.corpus.with_name("<img src=x>`!(y)"))
    run = lab.client.get_run(lab.run(until="data").outcomes["data"].mlflow_run_id)
    assert "&#60;img src=x&#62;&#96;&#33;&#40;y&#41;" in run.data.tags["mlflow.note.content"]
    assert public("https://me:secret@host/a.jsonl?signature=secret") == "https://host/a.jsonl"


@pytest.fixture
def registry(tmp_path, mlflow_uri):
    """Stores a folder's files as a release, and logs that as one run's last stage would."""
    store, name = Store(str(tmp_path / "store")), f"model-{uuid.uuid4().hex[:8]}"

    def release(key, write, gates_failed=0, run=None, stage="release"):
        folder = store.volume.scratch("scratch")
        write(folder)
        manifest = Manifest(
            **{"stage": stage, "key": key, "identity": Identity(settings="", source="")},
            **{"parents": {}, "config": {}, "seed": 0, "precision": "fp32", "kernels": None},
            **{"metrics": {}, "seconds": 0, "created": datetime.now(UTC)},
            files=contents(folder),
        )
        store.publish(folder, manifest)
        with Log(Outbox(store.volume, mlflow_uri), name, run or uuid.uuid4().hex, stage) as log:
            entry = Release(path="", gates_failed=gates_failed, ancestors=[])
            log.output_model(store.volume.url(""), manifest, entry)
        assert store.volume.names("lineage") == []
        return {v.version: v.aliases for v in versions(connect(mlflow_uri)) if v.name == name}

    release.name = name
    return release


def test_a_release_that_fails_a_gate_is_registered_and_not_promoted(registry):
    def write(folder):
        (folder / "config.json").write_text("{}")

    assert registry("a", write, gates_failed=1) == {"1": ("candidate",)}
    assert registry("b", write, run="twice") == {"1": (), "2": ("candidate", "champion")}
    later = {"1": (), "2": ("champion",), "3": ("candidate",)}
    assert registry("c", write, gates_failed=2) == later
    # Found in the cache, by the same task tried again and by another run.
    assert registry("b", write, run="twice") == registry("b", write) == later


def test_pyfunc_loads_a_version_without_pickle_and_writes_what_the_model_does(
    registry, tiny, mlflow_uri, monkeypatch
):
    import torch

    from k3 import checkpoint
    from k3.chat import ChatFormat, train_tokenizer

    chat = ChatFormat(train_tokenizer(["one two three"], 512))
    model = tiny(vocab_size=512)

    def write(folder, model=model):
        checkpoint.save(model, folder)
        chat.save(folder)

    registry("a", write, stage="pretrain-1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    loaded = mlflow.pyfunc.load_model(f"models:/{registry.name}@champion")

    def greedy(text):
        tokens = [chat.tokenizer.bos, *chat.tokenizer.encode(text)]
        for _ in range(4):
            tokens.append(int(model.logits(torch.tensor([tokens]))[0, -1].argmax()))
        return chat.tokenizer.decode(tokens[-4:])

    assert loaded.predict(["one", "two x"], {"max_tokens": 4}) == [greedy("one"), greedy("two x")]
    assert len(loaded.predict("one", {"max_tokens": 4, "chat": True})) == 1
    with pytest.raises(UserError, match="effort must be one of"):
        loaded.predict(["one"], {"effort": "most"})

    registry("a", lambda folder: write(folder, tiny(1, vocab_size=512)), stage="pretrain-1")
    with pytest.raises(UserError, match="no longer holds the model"):
        mlflow.pyfunc.load_model(f"models:/{registry.name}/1")
