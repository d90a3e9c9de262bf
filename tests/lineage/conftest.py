"""The real planner, runner, store and MLflow, around stages that only write what they are told."""

import json
import sys
import uuid
from types import SimpleNamespace

import pytest

from k3.cli.main import main
from k3.config import load_recipe, load_site
from k3.lineage.tracker import connect
from k3.pipeline import planning, runner
from k3.pipeline.checks import begin, end
from k3.pipeline.graph import stages
from k3.pipeline.keys import KeyedStage
from k3.pipeline.models import find_run
from k3.records.results import RESULTS_FILE, Results
from k3.records.source import Code
from k3.records.store import Store

NO_MODEL = ("data", "tokenizer", "pack", "budgets", "evaluate")


class Lab:
    def __init__(self, folder, mlflow_uri):
        self.name = f"lab-{uuid.uuid4().hex[:8]}"
        self.store, self.client = Store(str(folder / "store")), connect(mlflow_uri)
        self.site = json.dumps({"store": str(folder / "store"), "mlflow": mlflow_uri})
        self.corpus = folder / "corpus"
        self.corpus.mkdir()
        (self.corpus / "moby.txt").write_text("Call me Ishmael.")
        # Labs share a registry, so each has code of its own, and with it addresses.
        self.code, self.during, self.metrics = {"data": self.name}, {}, {}

    def stage(self, job, settings):
        for step in (1, 2, 3):
            job.report(step, 3, {"loss": 6 / step, "success": step / 4})
        parents = [(path / "made").read_text() for path in job.parents.values()]
        text = [file.read_text() for file in self.corpus.iterdir()] if job.name == "data" else []
        made = hash(repr((settings, parents, text, self.code.get(job.name))))
        (job.out / "made").write_text(str(made))
        if job.name not in NO_MODEL:
            (job.out / "config.json").write_text("{}")
        if job.name == "evaluate":
            (job.out / RESULTS_FILE).write_bytes(Results().dumps())
        self.during.get(job.name, lambda job: None)(job)
        return {"loss": 2.0} | self.metrics.get(job.name, {})

    def run(self, *sets, until="release"):
        recipe = load_recipe("smoke", [f"name={self.name}", f"data.text={self.corpus}", *sets])
        run = begin(planning.plan_lifecycle(recipe, load_site(self.site), until), "")
        for name in run.plan.wanted:
            run = runner.run_stage(run, name)
        end(run)
        return find_run(self.store, run.id)


@pytest.fixture(scope="session")
def open_lab(mlflow_uri):
    def open_lab(folder, monkeypatch):
        lab = Lab(folder, mlflow_uri)
        for stage in stages(load_recipe("smoke")).values():
            stand_in = SimpleNamespace(run=lab.stage)
            monkeypatch.setitem(sys.modules, f"k3.pipeline.stages.{stage.module}", stand_in)

        def code(step):
            return Code({}, lab.code.get(step.stage.name, ""))

        monkeypatch.setattr(KeyedStage, "code", code)
        monkeypatch.setattr(planning, "check_tasks", lambda *_, **__: None)
        monkeypatch.setattr("k3.pipeline.checks.check_site", lambda plan: None)
        return lab

    return open_lab


@pytest.fixture
def lab(open_lab, tmp_path, monkeypatch):
    return open_lab(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def whole(open_lab, tmp_path_factory):
    """A lab after one run of every stage. Tests only read it."""
    folder = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("K3_HOME", str(folder))
        lab = open_lab(folder, monkeypatch)
        lab.metrics["release"] = {"nan": float("nan"), "infinite": float("inf")}
        lab.first, lab.home = lab.run(), folder
    return lab


@pytest.fixture
def cli(capsys):
    def cli(lab, *arguments):
        capsys.readouterr()
        main([*map(str, arguments), "--site", lab.site])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return cli
