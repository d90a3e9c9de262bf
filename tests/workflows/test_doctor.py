"""`k3 doctor`, on a sound site and on sites with one thing wrong; and a stage's clean device."""

import json
import os
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch

from k3.cli.main import main
from k3.config import load_site
from k3.config.compute import Compute
from k3.infer.builtin import BuiltinEngine
from k3.kernels import dispatch, native, rms_norm
from k3.pipeline.doctor import CHECKS, examine
from k3.pipeline.job import Job
from k3.pipeline.ranks import run_apart
from k3.records.storage import Storage


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("K3_KERNELS", raising=False)
    yield
    dispatch.select("auto")


def failure(check, *sets):
    [finding] = examine(load_site("local", sets), [check])
    assert not finding.ok, finding
    return finding.detail


def test_a_sound_site_passes_every_check_and_keeps_no_file(mlflow_uri, home, capsys):
    sets = [f"--set=site.mlflow={mlflow_uri}", "--set=site.compute.parallel.data=2"]
    main(["doctor", "--json", *sets])
    findings = json.loads(capsys.readouterr().out)
    assert [list(finding) for finding in findings] == [["check", "ok", "detail"]] * len(CHECKS)
    assert {finding["check"]: finding["ok"] for finding in findings} == dict.fromkeys(CHECKS, True)
    assert "between 2 ranks" in findings[list(CHECKS).index("collectives")]["detail"]
    assert [path for path in (home / "store").rglob("*") if path.is_file()] == []


def test_a_failure_exits_with_1_after_the_other_checks(mlflow_uri, s3, capsys):
    sets = ["--set=site.store=s3://no-such-bucket/k3", f"--set=site.mlflow={mlflow_uri}"]
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--site", "small-cluster", *sets])
    store, _, mlflow = capsys.readouterr().out.splitlines()
    assert store.startswith("FAILED") and "bucket does not exist" in store and "AWS_*" in store
    assert mlflow.startswith("ok")


@pytest.mark.parametrize(
    ("check", "change", "remedy"),
    [
        ("devices", "compute.device=cuda:99", "compute.device is cuda:99"),
        ("collectives", "compute.parallel={data: 2, nodes: 2}", "by torchrun"),
        ("sandbox", "compute.sandbox.backend=nonesuch:Backend", "compute.sandbox.backend"),
        ("engine", "compute.engine.name=vllm", "compute.engine.name to builtin"),
    ],
)
def test_what_a_site_names_and_the_machine_lacks_is_found(check, change, remedy):
    assert remedy in failure(check, change)


def test_a_store_that_lets_both_writers_win_is_found(monkeypatch):
    monkeypatch.setattr(Storage, "create", lambda self, name, content: True)
    assert "If-None-Match" in failure("conditional writes", "store=memory://careless")


def test_a_missing_compiler_and_a_wrong_kernel_are_found(monkeypatch):
    right = rms_norm.rms_norm_cpu
    monkeypatch.setattr(rms_norm, "rms_norm_cpu", lambda *arguments: right(*arguments) * 1.01)
    assert "off PyTorch's; set compute.kernels to torch" in failure("kernels")
    monkeypatch.setattr(native, "library", lambda: None)
    assert "install g++" in failure("kernels")


def test_an_engine_that_disagrees_with_the_trainer_is_found(monkeypatch):
    generate = BuiltinEngine.generate

    def careless(*arguments):
        replies = generate(*arguments)
        replies[0].log_probs[:] += 0.01
        return replies

    monkeypatch.setattr(BuiltinEngine, "generate", careless)
    assert "off the trainer's" in failure("engine")


def test_the_gpu_s_cache_is_emptied_once_the_stage_before_has_let_go(bench, monkeypatch):
    models, alive = [], []

    def train(job):
        model = torch.nn.Identity()
        vars(model)["engine"] = [model]
        models.append(weakref.ref(model))

    bench.during["pretrain-1"] = train
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(models))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append(models[0]()))
    bench.run(until="pretrain-2")
    assert alive == [None]


STAGE = """
import os
def run(job, settings):
    (job.out / "made").write_text(settings)
    job.report(1, 1, {"loss": 2.0})
    return {"process": os.getpid()}
"""


def test_beside_ranks_a_stage_on_one_device_has_a_process_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "one_device.py").write_text(STAGE)
    monkeypatch.syspath_prepend(tmp_path)
    compute, heard = Compute(), []
    attach = partial(Job, "budgets", 0, {}, tmp_path, compute, None)
    job = attach(lambda *report: heard.append(report))
    metrics = run_apart(job, "one_device", "text", partial(attach, print))
    assert metrics["process"] != os.getpid() and not Path(f"/proc/{metrics['process']}").exists()
    assert heard == [(1, 1, {"loss": 2.0})] and (tmp_path / "made").read_text() == "text"
