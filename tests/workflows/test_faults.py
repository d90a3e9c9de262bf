"""SIGTERM, a full disk, MLflow away, the store away, and two runs in one store."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from k3.cli.main import main
from k3.lineage import log, outbox
from k3.lineage.tracker import connect
from k3.pipeline.job import Stopped
from k3.pipeline.run import Journal
from k3.records.store import Store

# `k3`, with each of the first three stages played by a function `stage(job)` that comes first.
STAND_IN = """
import sys, types
for name in ("data", "tokenizer", "pack"):
    run = lambda job, settings: stage(job) or {}
    sys.modules[f"k3.pipeline.stages.{name}"] = types.SimpleNamespace(run=run, __spec__=None)
from k3.cli.main import main
def k3_run(*arguments):
    main(["run", "smoke", "--until", "pack", "--set", f"data.text={sys.argv[1]}", *arguments])
"""


def save(job, text):
    files = job.checkpoints.put(text, lambda folder: (folder / "state").write_text(text))
    job.checkpoints.commit(text, files)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_lets_a_training_stage_save_and_the_next_run_resumes(bench, capsys, mlflow_uri):
    def train(job):
        assert not job.stopping()
        job.report(1, 9, {"loss": 5.0})
        terminate()
        terminate()  # A scheduler may signal both the process and its group.
        assert job.stopping()
        save(job, "step-1")
        raise Stopped

    bench.during["pretrain-1"] = train
    with pytest.raises(SystemExit, match="143"):
        bench.run(until="pretrain-1")
    assert capsys.readouterr().err.splitlines()[-1].startswith("k3: stopped by SIGTERM")
    run = next(iter(Journal(bench.store.volume)))
    query = f"tags.`k3.run` = '{run.id}' AND status = 'KILLED'"
    experiment = connect(mlflow_uri).get_run(run.mlflow_run_id).info.experiment_id
    killed = connect(mlflow_uri).search_runs([experiment], query)
    assert {r.info.run_name: r.data.metrics for r in killed} == {
        run.id: {},
        "pretrain-1": {"loss": 5.0},
    }

    found = []
    bench.during["pretrain-1"] = lambda job: found.extend(
        [job.stopping(), *job.checkpoints.saved()]
    )
    assert bench.run(until="pretrain-1") == ["pretrain-1"]
    assert (found[0], found[1].name) == (False, "step-1")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_sigterm_lets_budgets_save_its_results_which_go_once_it_is_stored(bench, capsys):
    def sample(job):
        terminate()
        assert job.stopping()
        job.checkpoints.append("an episode")
        raise Stopped

    bench.during["budgets"] = sample
    with pytest.raises(SystemExit, match="143"):
        bench.run(until="budgets")
    found = []
    bench.during["budgets"] = lambda job: found.extend(job.checkpoints.appended())
    assert bench.run(until="budgets") == ["budgets"] and found == ["an episode"]
    assert "resuming from saved results" in capsys.readouterr().err
    assert not bench.jobs["budgets"].checkpoints.has_results()


@pytest.mark.parametrize(("stage", "grace"), [("tokenizer", 1000), ("pretrain-1", 0.1)])
def test_sigterm_stops_a_stage_that_cannot_save_or_takes_too_long(bench, stage, grace):
    def stubborn(job):
        try:
            terminate()
            time.sleep(60)
        except Exception:
            pass

    bench.during[stage] = stubborn
    bench.change_site(grace_seconds=grace)
    with pytest.raises(SystemExit, match="143"):
        bench.run(until=stage)
    assert "data" in bench.outcomes and stage not in bench.outcomes


def test_a_stage_that_ends_within_its_grace_is_kept(bench):
    bench.during["pretrain-1"] = lambda job: terminate()
    with pytest.raises(SystemExit, match="143"):
        bench.run(until="pretrain-2")
    assert list(bench.outcomes)[-1] == "pretrain-1"
    assert bench.run(until="pretrain-2") == ["pretrain-2"]


FILLS_THE_DISK = """
import os, pathlib, numpy, safetensors.numpy
ballast = pathlib.Path(os.environ["K3_HOME"], "ballast")
ballast.write_bytes(bytes(8_000_000))
def stage(job):
    print(job.name, "from", [saved.name for saved in job.checkpoints.saved()])
    for name, size in (("small", 10), ("large", 9_000_000)) if job.name == "pack" else ():
        state = {"x": numpy.zeros(size, "uint8")}
        write = lambda folder: safetensors.numpy.save_file(state, folder / "state")
        job.checkpoints.commit(name, job.checkpoints.put(name, write))
try:
    k3_run()
except SystemExit as exit:
    print("status", exit.code)
ballast.unlink()
k3_run()
"""


def test_a_full_disk_is_one_message_and_costs_no_checkpoint(bench, home):
    small_disk = ["bwrap", "--dev-bind", "/", "/", "--size", "16000000", "--tmpfs", home]
    if subprocess.run(["env", *small_disk, "true"]).returncode:
        pytest.skip("bubblewrap cannot mount a small disk here")
    command = [*small_disk, sys.executable, "-c", STAND_IN + FILLS_THE_DISK, bench.text]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("k3: the disk is full") == 1
    worked = [
        "data from []",
        "tokenizer from []",
        "pack from []",
        "status 1",
        "pack from ['small']",
    ]
    assert done.stdout.splitlines()[:5] == worked


@pytest.fixture
def nobody():
    """The address of a port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_a_run_goes_on_without_mlflow_and_lineage_catches_up(
    bench, nobody, mlflow_server, caplog, capsys
):
    def train(job):
        job.report(1, 2, {"loss": math.inf})
        job.attach("notes.txt", "kept")

    bench.during["sft"] = train
    bench.change_site(mlflow=nobody)
    assert bench.run(sets=["name=offline"])[-1] == "release"
    assert caplog.text.count("MLflow cannot be reached") == 1
    assert {outcome.mlflow_run_id for outcome in bench.outcomes.values()} == {None}
    ended = time.time()

    bench.change_site(mlflow=mlflow_server.url)
    capsys.readouterr()
    main(["show", "--json", "--site", bench.site])
    shown, client = json.loads(capsys.readouterr().out), connect(mlflow_server.url)
    runs = {stage["name"]: client.get_run(stage["mlflow_run_id"]) for stage in shown["stages"]}
    for run in (*runs.values(), client.get_run(shown["mlflow_run_id"])):
        assert run.info.status == "FINISHED" and run.info.end_time <= 1000 * ended
    sft = runs["sft"]
    assert sft.data.tags["mlflow.parentRunId"] == shown["mlflow_run_id"]
    assert sft.data.tags["k3.parent.model"] == runs["pretrain-4"].info.run_id
    assert len(client.get_metric_history(sft.info.run_id, "loss")) == 2
    assert "notes.txt" in [file.path for file in client.list_artifacts(sft.info.run_id)]
    [version] = client.search_model_versions("name = 'offline'")
    assert version.tags["k3.path"] == bench.outcomes["release"].path
    assert bench.store.volume.names(outbox.WAITING) == []


def test_an_mlflow_that_falls_silent_in_mid_stage_misses_nothing(bench, mlflow_server, monkeypatch):
    def train(job):
        for step in range(1, 7):
            with monkeypatch.context() as patience:
                patience.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
                patience.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1" if step in (3, 4) else "60")
                os.killpg(mlflow_server.group, signal.SIGSTOP if step in (3, 4) else signal.SIGCONT)
                job.report(step, 6, {"reward": step / 2})
            waiting.append(len(bench.store.volume.names(outbox.WAITING)))

    waiting = []
    monkeypatch.setattr(log, "FLUSH_SECONDS", 0)
    monkeypatch.setattr(outbox, "RETRY_SECONDS", 0)
    bench.during["tokenizer"] = train
    bench.change_site(mlflow=mlflow_server.url)
    try:
        bench.run(until="tokenizer")
    finally:
        os.killpg(mlflow_server.group, signal.SIGCONT)
    assert waiting == [0, 0, 1, 2, 0, 0]
    run_id = bench.outcomes["tokenizer"].mlflow_run_id
    curve = connect(mlflow_server.url).get_metric_history(run_id, "reward")
    assert sorted((point.step, point.value) for point in curve) == [(s, s / 2) for s in range(1, 7)]


@pytest.fixture
def gate():
    """A proxy before MLflow that lets nobody through. Its `status` says how."""

    class Refusal(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(server.status)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(401, "MLFLOW_TRACKING_TOKEN"), (403, "--allowed-hosts"), (404, "check the address")],
)
def test_an_mlflow_that_turns_the_client_away_stops_a_run_at_its_start(
    bench, gate, capsys, status, remedy
):
    gate.status = status
    bench.change_site(mlflow=f"http://127.0.0.1:{gate.server_port}")
    with pytest.raises(SystemExit, match="2"):
        bench.run(until="data")
    [message] = capsys.readouterr().err.splitlines()
    assert remedy in message and bench.store.volume.names("") == []


def test_an_mlflow_that_turns_the_client_away_later_costs_no_stage(bench, gate, caplog):
    gate.status = 503
    bench.during["data"] = lambda job: (setattr(gate, "status", 401), outbox._failed.clear())
    bench.change_site(mlflow=f"http://127.0.0.1:{gate.server_port}")
    assert bench.run(until="tokenizer") == ["data", "tokenizer"]
    assert "takes no updates" in caplog.text and "MLFLOW_TRACKING_TOKEN" in caplog.text
    assert bench.store.volume.names(outbox.WAITING)


def test_a_bucket_that_does_not_exist_is_one_message(bench, s3, capsys):
    bench.change_site(store="s3://no-such-bucket/k3")
    with pytest.raises(SystemExit, match="2"):
        bench.run(until="data")
    [message] = capsys.readouterr().err.splitlines()
    assert "s3://no-such-bucket/k3" in message and "bucket does not exist" in message


HOLDS_THE_FIRST_STAGE = """
def stage(job):
    print("made", job.name, flush=True)
    if job.name == "data":
        sys.stdin.read()
    (job.out / "made").write_text(job.name)
k3_run("--site", sys.argv[2])
"""


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_two_runs_in_one_store_make_each_artifact_once(bench, request, tmp_path, kind):
    if kind == "s3":
        bench.change_site(store=request.getfixturevalue("s3_url"))

    def start(machine):
        command = [sys.executable, "-c", STAND_IN + HOLDS_THE_FIRST_STAGE, bench.text, bench.site]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = os.environ | {"K3_HOME": str(tmp_path / machine)}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    with start("first") as first:
        assert first.stdout.readline() == "made data\n", first.communicate()
        with start("second") as second:
            assert any("waiting for another run" in line for line in second.stderr)
            outputs = [run.communicate()[0] for run in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    made = [line for output in outputs for line in output.splitlines() if line.startswith("made")]
    assert sorted(made) == ["made pack", "made tokenizer"]

    store = Store(json.loads(bench.site)["store"])
    one, other = (run.outcomes for run in Journal(store.volume))
    for name in ("data", "tokenizer", "pack"):
        assert one[name].address == other[name].address
        assert one[name].cached != other[name].cached
        assert (store.fetch(store.get(one[name].address)) / "made").read_text() == name
