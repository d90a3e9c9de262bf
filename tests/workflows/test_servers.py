"""docs/cluster.md's steps, against SeaweedFS and an MLflow server whose artifacts lie in it."""

import json
import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import yaml
from mlflow.store.artifact import s3_artifact_repo

from k3.cli.main import main
from k3.config import load_recipe
from k3.lineage.outbox import REFUSED, WAITING
from k3.lineage.tracker import connect
from k3.pipeline.doctor import IN_CONTAINER
from k3.pipeline.graph import stages
from k3.pipeline.models import find_run
from k3.records.storage import Storage
from k3.records.store import Store, lease

pytestmark = pytest.mark.real
GRAPH = stages(load_recipe("smoke"))


def test_of_many_that_want_one_lease_each_gets_it_in_turn(seaweedfs):
    storage, holders, most = Storage("s3://bucket/leases"), [], []
    assert [storage.create("name", text) for text in "ab"] == [True, False]
    assert storage.read("name") == b"a"

    def work(_):
        with lease(storage, "key", lambda: None, beat=3):
            holders.append(None)
            time.sleep(0.2)
            most.append(len(holders))
            holders.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert most == [1] * 6


@pytest.fixture(scope="module")
def mlflow(seaweedfs, start_mlflow):
    """It knows itself as 127.0.0.1, and not as localhost."""
    options = ["--default-artifact-root", "s3://bucket/mlflow", "--allowed-hosts", "127.0.0.1:*"]
    with start_mlflow(*options) as server:
        yield server.url


@pytest.mark.parametrize("remedy", ["--allowed-hosts", "needs boto3", "AWS_* keys"])
def test_what_will_not_mend_itself_stops_a_run_at_its_start(
    bench, mlflow, monkeypatch, capsys, remedy
):
    # MLflow and boto3 would keep the keys that they first saw.
    uncached = s3_artifact_repo._cached_get_s3_client.__wrapped__
    monkeypatch.setattr(s3_artifact_repo, "_cached_get_s3_client", uncached)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    bench.change_site(mlflow=mlflow)
    if remedy == "--allowed-hosts":
        bench.change_site(mlflow=mlflow.replace("127.0.0.1", "localhost"))
    elif remedy == "needs boto3":
        monkeypatch.setitem(sys.modules, "boto3", None)
    else:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(SystemExit, match="2"):
        bench.run(until="data", sets=["name=refused"])
    assert remedy in capsys.readouterr().err.splitlines()[-1] and not bench.jobs
    if experiment := connect(mlflow).get_experiment_by_name("refused"):
        runs = connect(mlflow).search_runs([experiment.experiment_id])
        assert {run.info.status for run in runs} == {"FAILED"}


def blocks(checkout, language):
    return re.findall(
        rf"(?ms)^```{language}\n(.*?)^```", (checkout / "docs/cluster.md").read_text()
    )


def shell_lines(checkout):
    return "".join(blocks(checkout, "sh")).replace("\\\n", "").splitlines()


def commands(checkout):
    return [shlex.split(line)[1:] for line in shell_lines(checkout) if line.startswith("k3 ")]


@pytest.fixture(scope="module")
def ours(checkout, seaweedfs, mlflow, tmp_path_factory):
    """The page's own site, with these servers' addresses."""
    site = yaml.safe_load(blocks(checkout, "yaml")[0]) | {
        "store": "s3://bucket/k3",
        "mlflow": mlflow,
    }
    endpoint = dict.fromkeys(
        ("AWS_ENDPOINT_URL", "FLYTE_AWS_ENDPOINT"), seaweedfs["AWS_ENDPOINT_URL"]
    )
    site["flyte"]["environment"] = endpoint
    file = tmp_path_factory.mktemp("ours") / "ours.yaml"
    file.write_text(json.dumps(site))
    return file


@pytest.fixture(scope="module")
def backend(package, ours):
    return package(str(ours))


@pytest.fixture(scope="module")
def vault(seaweedfs):
    return {
        ("k3-store", "access-key-id"): seaweedfs["AWS_ACCESS_KEY_ID"],
        ("k3-store", "secret-access-key"): seaweedfs["AWS_SECRET_ACCESS_KEY"],
    }


def test_the_doctor_passes_in_every_container(backend, vault):
    lines = backend.launch("k3.workflows.doctor.doctor", "s3://bucket/doctor", vault).splitlines()
    assert len(lines) == sum(map(len, IN_CONTAINER.values()))
    assert all(line.startswith("ok") for line in lines)
    assert "artifact back from s3://bucket/mlflow" in lines[2]


def test_an_execution_and_its_mlflow_run_link_to_each_other(backend, vault, ours, mlflow):
    files, site = fsspec.filesystem("s3"), json.loads(ours.read_text())
    files.pipe_file("bucket/recipes/mine.yaml", b"extends: smoke\nname: mine")
    inputs = {"recipe": "s3://bucket/recipes/mine.yaml", "site": "", "until": "data", "reuse": []}
    inputs["sets"] = ["site.compute.threads=1"]
    backend.run_alone("k3.tasks.launch.start", inputs, "s3://bucket/start", vault)

    store = Store(site["store"])
    run = find_run(store)
    assert (run.name, run.compute["threads"], store.volume.names(WAITING)) == ("mine", 1, [])
    tracked = connect(mlflow).get_run(run.mlflow_run_id)
    page = f"{site['flyte']['console']}/projects/k3/domains/development/executions/test"
    assert f"[k3/development/test]({page})" in tracked.data.tags["mlflow.note.content"]
    assert tracked.data.tags["k3.image"] == site["flyte"]["data"]["image"]
    assert files.exists(f"{tracked.info.artifact_uri}/requirements.txt")
    deck = files.cat_file("bucket/start/0/deck.html").decode()
    assert f'href="{mlflow}/#/runs/{run.mlflow_run_id}"' in deck


def test_the_page_s_commands_that_need_no_cluster_run_and_the_rest_name_real_forms(
    checkout, backend, ours, monkeypatch
):
    monkeypatch.chdir(ours.parent)
    lines, own = shell_lines(checkout), commands(checkout)
    assert [words[0] for words in own] == ["doctor", "plan", "show", "export"]
    for words in own[:2]:
        main(words)
    [packaging] = [line for line in lines if " package " in line]
    assert shlex.split(packaging) == ["K3_SITE=ours.yaml", *backend.PACKAGE]
    launches = re.findall(r"remote-launchplan (\S+)(.*)", "\n".join(lines))
    assert launches
    for name, options in launches:
        form = backend.launch_plans[name].default_inputs.parameters
        assert set(re.findall(r" --(\w+)", options)) <= set(form)


def test_a_mistake_fails_the_first_task_and_is_not_retried(backend, vault):
    backend.attempts.clear()
    with pytest.raises(RuntimeError, match="registered with"):
        backend.launch("k3.smoke", "s3://bucket/mistake", vault, site="local")
    assert len(backend.attempts) == 1


def test_smoke_runs_in_containers_that_share_only_s3_and_mlflow(
    checkout, backend, vault, ours, mlflow, monkeypatch
):
    """On the way, the machine that runs SFT is taken away."""
    store, s3_url = Store("s3://bucket/k3"), "s3://bucket/smoke"
    backend.attempts.clear()

    def preempt(node, process):
        if node == "sft":
            backend.watch = lambda node, process: None
            while process.poll() is None:
                works = store.volume.names("work")
                if any(store.volume.read(f"work/{key}/latest.json") for key in works):
                    return process.terminate()
                time.sleep(0.2)

    backend.watch = preempt
    sets = ["site.compute={threads: 1, checkpoint_seconds: 2}", "site.grace_seconds=120"]
    release = backend.launch("k3.smoke", s3_url, vault, sets=sets)

    [(node, error)] = [attempt for attempt in backend.attempts if attempt[1]]
    assert node == "sft" and "stopped by SIGTERM" in error
    run = find_run(store)
    assert list(run.outcomes) == list(GRAPH)
    assert release == run.outcomes["release"].path and release.startswith("s3://")
    assert (store.fetch(store.get(run.outcomes["release"].address)) / "config.json").is_file()
    assert [store.volume.names(folder) for folder in ("work", WAITING, REFUSED)] == [[], [], []]
    deck = fsspec.filesystem("s3").cat_file(f"{s3_url}/pretrain/pretrain-1/0/deck.html").decode()
    assert run.outcomes["pretrain-1"].path in deck

    client = connect(mlflow)
    assert client.get_run(run.mlflow_run_id).info.status == "FINISHED"
    for name, outcome in run.outcomes.items():
        tracked = client.get_run(outcome.mlflow_run_id)
        assert (tracked.info.status, tracked.data.tags["k3.cached"]) == ("FINISHED", "False")
        for role, parent in GRAPH[name].parents.items():
            assert tracked.data.tags[f"k3.parent.{role}"] == run.outcomes[parent].mlflow_run_id
    # Each step once: the retry began where the first attempt stopped. The last point is the result.
    curve = client.get_metric_history(run.outcomes["sft"].mlflow_run_id, "loss")
    steps = load_recipe("smoke").sft.steps
    assert sorted(point.step for point in curve)[:steps] == list(range(1, steps + 1))
    [version] = client.search_model_versions(f"run_id = '{run.outcomes['release'].mlflow_run_id}'")
    assert version.tags["k3.path"] == release

    monkeypatch.chdir(ours.parent)
    for words in commands(checkout)[2:]:
        main(words)
    assert (ours.parent / "model/config.json").is_file()
