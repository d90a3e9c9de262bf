"""`k3 lineage`, `k3 diff` and `k3 gc`."""

import hashlib
import io
import shutil
import socket
import sys
from pathlib import Path

import pytest

from k3.pipeline import garbage
from k3.pipeline.models import find_run
from k3.pipeline.run import Journal
from k3.records.results import RESULTS_FILE, Finding, Results, Verdict
from k3.records.store import lease

SPECIALISTS = [
    f"rl-{domain}-{effort}"
    for domain in ("general", "agent", "coding")
    for effort in ("max", "high", "low")
]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def refused(capsys, cli, *arguments):
    with pytest.raises(SystemExit, match="2"):
        cli(*arguments)
    return capsys.readouterr().err


def test_lineage_draws_the_teachers_under_the_student_and_ends_at_the_files(whole, cli, capsys):
    lines = cli(whole, "lineage", f"models:/{whole.name}@champion").splitlines()
    drawn = [tuple(line.split()[:2]) for line in lines if line.strip()[:1] in ("●", "├", "└")]
    assert sorted(name for _, name in drawn) == sorted([*whole.first.outcomes, "corpus"])
    under = drawn[drawn.index(("●", "distill")) + 1 : drawn.index(("●", "sft"))]
    assert {name for _, name in under} == {*SPECIALISTS, "budgets"}
    assert drawn[0] == ("●", "release") and drawn[-2:] == [("●", "data"), ("└─", "corpus")]
    [source] = cli(whole, "lineage", "sft", "--json")["stages"][0]["sources"]
    file = {"name": "moby.txt", "bytes": 16, "digest": sha256("Call me Ishmael.")}
    assert (source["path"], source["files"]) == (str(whole.corpus), [file])
    missing = refused(capsys, cli, whole, "lineage", f"models:/{whole.name}/7")
    assert "is not in MLflow's registry" in missing


def test_diff_names_the_setting_the_file_and_the_code_that_changed(lab, cli, capsys):
    first = lab.run(until="pretrain-1")
    assert "there is no run `previous`" in refused(capsys, cli, lab, "diff", "previous")
    assert "Nothing differs" in cli(lab, "diff", first.mlflow_run_id, "latest")

    (lab.corpus / "\x1b[2J.txt").write_text("Some years ago.")
    lab.code["tokenizer"], lab.metrics["pretrain-1"] = "edited", {"loss": 1.5}
    lab.run("pretrain.optimizer.lr=0.125", until="pretrain-2")
    found = cli(lab, "diff", first.id, "--json")
    lr = first.recipe["pretrain"]["optimizer"]["lr"]
    assert found["recipe"] == [{"name": "pretrain.optimizer.lr", "a": lr, "b": 0.125}]
    added = {"name": "corpus/\x1b[2J.txt", "a": None, "b": sha256("Some years ago.")}
    assert (found["files"], found["compute"], found["environment"]) == ([added], [], [])
    assert {stage["name"]: stage["causes"] for stage in found["stages"]} == {
        "data": ["settings"],
        "tokenizer": ["code", "parents"],
        "pack": ["parents"],
        "pretrain-1": ["settings", "parents"],
        "pretrain-2": ["only in B"],
    }
    assert found["stages"][3]["metrics"] == [{"name": "loss", "a": 2.0, "b": 1.5}]
    shown = cli(lab, "diff", "previous")
    assert "0.125" in shown and "\\x1b[2J.txt" in shown and "\x1b" not in shown


def test_diff_sets_results_and_gates_side_by_side(lab, cli):
    for value in (0.5, 0.75):
        run = lab.run(until="data")
        same = Finding("sft", "unmeasurable", float("nan"), 4)
        success = Finding("distill", "success", value, 40, value - 0.1, value + 0.1, percent=True)
        results = Results(
            (same, success), verdicts=(Verdict("success >= 0.7", value, value > 0.7),)
        )
        lab.store.volume.write(f"evaluate/{value}/{RESULTS_FILE}", results.dumps().decode())
        outcome = run.outcomes["data"].model_copy(update={"address": f"evaluate/{value}"})
        journal = Journal(lab.store.volume)
        journal.open(run.model_copy(update={"stages": ["evaluate"], "outcomes": {}}))
        journal.add(run.id, outcome.model_copy(update={"name": "evaluate"}))
    found = cli(lab, "diff", "previous", "--json")
    assert [(row["a"]["value"], row["b"]["value"]) for row in found["results"]] == [(0.5, 0.75)]
    assert found["gates"] == [{"name": "success >= 0.7", "a": False, "b": True}]
    [row] = [line for line in cli(lab, "diff", "previous").splitlines() if "distill" in line]
    assert " ".join(row.split()[2:]) == "50.0% (40.0% to 60.0%) 75.0% (65.0% to 85.0%) +25.0%"


def listed(found):
    return {item["address"] for item in found["garbage"]}


def files(lab):
    root = lab.store.volume.local("")
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_gc_shows_first_and_deletes_only_what_was_confirmed(lab, cli, monkeypatch):
    old, new = (lab.run(f"pretrain.optimizer.lr={lr}", until="pretrain-1") for lr in (0.1, 0.2))
    doomed = old.outcomes["pretrain-1"].address
    lab.store.volume.write("notes/0123456789abcdef/mine.txt", "Not an artifact.")
    before, folder = files(lab), lab.store.volume.local(doomed)
    size = sum(len(content) for path, content in before.items() if folder in path.parents)
    assert cli(lab, "gc", "--json")["garbage"] == [{"address": doomed, "bytes": size}]
    assert listed(cli(lab, "gc", "--keep", 2, "--json")) == set()
    assert listed(cli(lab, "gc", "--keep-run", old.id, "--json")) == set()
    assert len(listed(cli(lab, "gc", "--keep", 0, "--json"))) == 5
    for typed in (io.StringIO("y\n"), Terminal("\n"), Terminal("no\n"), Terminal("")):
        monkeypatch.setattr(sys, "stdin", typed)
        shown = cli(lab, "gc")
        assert doomed in shown and "Nothing was deleted" in shown
    assert files(lab) == before

    monkeypatch.setattr(sys, "stdin", Terminal("Y\n"))
    assert "Deleted 1 of 1" in cli(lab, "gc")
    assert files(lab) == {p: content for p, content in before.items() if folder not in p.parents}
    assert all(lab.store.fetch(lab.store.get(o.address)) for o in new.outcomes.values())
    assert "1 of its artifacts" in Path(cli(lab, "report", old.id).strip()).read_text("utf-8")


def test_gc_keeps_all_that_a_registered_version_descends_from(whole, lab, cli):
    shutil.copytree(whole.store.volume.local(""), lab.store.volume.local(""))
    found = cli(lab, "gc", "--keep", 0, "--yes", "--json")
    assert (found["garbage"], found["deleted"]) == ([], [])
    assert f"{whole.name} version 1 @candidate @champion" in [k["name"] for k in found["kept"]]


def test_gc_keeps_a_model_that_was_registered_by_hand_until_its_version_is_deleted(lab, cli):
    base = lab.run(until="pretrain-2").outcomes
    lab.client.create_registered_model(lab.name)
    lab.client.create_model_version(lab.name, "/weights", base["pretrain-1"].mlflow_run_id)
    assert cli(lab, "gc", "--keep", 0, "--yes", "--json")["deleted"] == [base["pretrain-2"].address]
    lab.client.delete_model_version(lab.name, "1")
    assert len(cli(lab, "gc", "--keep", 0, "--yes", "--json")["deleted"]) == 4


def test_gc_leaves_a_run_at_work_its_checkpoints_and_all_that_it_may_find(lab, cli, monkeypatch):
    ahead = lab.run(until="pack").outcomes
    lab.store.volume.remove(ahead["tokenizer"].address)
    work, seen = f"work/{ahead['tokenizer'].key}", []

    def collect_and_break_off(job):
        job.checkpoints.commit("one", job.checkpoints.put("one", lambda to: (to / "x").touch()))
        seen.append(cli(lab, "gc", "--keep", 0, "--yes", "--json"))
        raise KeyboardInterrupt

    monkeypatch.setattr(garbage, "QUIET_SECONDS", 0)
    lab.during["tokenizer"] = collect_and_break_off
    with pytest.raises(KeyboardInterrupt):
        lab.run(until="pack")
    assert seen[0]["garbage"] == [] and seen[0]["kept"][-1]["why"] == "at work"
    assert listed(cli(lab, "gc", "--json")) == set()

    with lease(lab.store.volume, ahead["tokenizer"].key, pytest.fail):
        Journal(lab.store.volume).begin(find_run(lab.store).id, "tokenizer", "other/" + "0" * 16)
        found = cli(lab, "gc", "--keep", 0, "--json")
    assert found["leased"] == [work] and work not in listed(found)
    assert work in cli(lab, "gc", "--keep", 0, "--yes", "--json")["deleted"]
    assert lab.store.volume.names("work") == []


def test_gc_deletes_nothing_that_was_taken_after_it_looked(lab, mlflow_uri):
    data = lab.run(until="data").outcomes["data"]
    found, volume = garbage.survey(lab.store, mlflow_uri, 0, ()), lab.store.volume
    assert [item.address for item in found.garbage] == [data.address]
    with lease(volume, data.key, pytest.fail):
        assert garbage.remove(volume, found, found.garbage) == []
    lab.run(until="data")
    assert garbage.remove(volume, found, found.garbage) == [] and lab.store.find(data.address)


def test_gc_refuses_when_it_cannot_know_what_is_registered(lab, cli, capsys, monkeypatch):
    lab.run(until="data")
    assert "--keep must be 0 or more" in refused(capsys, cli, lab, "gc", "--keep", -1)
    assert "there is no run `typo`" in refused(capsys, cli, lab, "gc", "--keep-run", "typo")
    before = files(lab)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{held.getsockname()[1]}"
        lab.site = f'{{"store": "{lab.store.volume.url("")}", "mlflow": "{nobody}"}}'
        message = refused(capsys, cli, lab, "gc", "--keep", 0, "--yes")
    assert "MLflow cannot be reached" in message and files(lab) == before


def test_gc_refuses_when_the_registry_does_not_know_the_store_s_runs(whole, lab, cli, capsys):
    shutil.copytree(whole.store.volume.local(""), lab.store.volume.local(""))
    before, empty = files(lab), f"sqlite:///{lab.corpus.parent}/empty.db"
    lab.site = f'{{"store": "{lab.store.volume.url("")}", "mlflow": "{empty}"}}'
    message = refused(capsys, cli, lab, "gc", "--keep", 0, "--yes")
    assert f"does not know 1 of the store's runs, such as {whole.first.id}" in message
    assert files(lab) == before
    kept = cli(lab, "gc", "--keep", 0, "--keep-run", whole.first.id, "--yes", "--json")
    assert kept["deleted"] == []


def test_an_artifact_that_lost_a_file_is_made_again(lab, caplog):
    made = Path(lab.run(until="data").outcomes["data"].path) / "made"
    made.unlink()
    assert not lab.run(until="data").outcomes["data"].cached and made.exists()
    assert "lacks made" in caplog.text
    assert lab.run(until="data").outcomes["data"].cached
