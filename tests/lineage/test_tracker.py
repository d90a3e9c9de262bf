import json
import uuid
from pathlib import Path

import pytest

from k3.lineage.log import Log
from k3.lineage.outbox import REFUSED, WAITING, Outbox
from k3.lineage.tracker import connect
from k3.records.storage import Storage


@pytest.fixture
def volume(tmp_path):
    return Storage(str(tmp_path))


@pytest.fixture
def log(volume, mlflow_uri):
    """Opens the log of a stage of one run, as a fresh task would."""
    run = uuid.uuid4().hex

    def open_log(stage=None, experiment="tracker"):
        return Log(Outbox(volume, mlflow_uri), experiment, run, stage)

    return open_log


@pytest.fixture
def client(mlflow_uri):
    return connect(mlflow_uri)


def test_parameters_are_named_as_set_names_them(log, client):
    with log() as run:
        run.describe({"sft": {"steps": 3, "sizes": [1, 2]}})
    params = client.get_run(run.mlflow_run_id).data.params
    assert params == {"sft.steps": "3", "sft.sizes.0": "1", "sft.sizes.1": "2"}


def test_a_curve_is_held_back_and_then_written_whole(log, client):
    with log("sft") as sft:
        sft.begin_making("sft/key")
        for step in range(1200):
            sft.record({"../loss//(nats)": step / 2}, step)
        assert not client.get_run(sft.mlflow_run_id).data.metrics
    curve = client.get_metric_history(sft.mlflow_run_id, "loss/_nats_")
    assert sorted((m.step, m.value) for m in curve) == [(step, step / 2) for step in range(1200)]


def test_a_failed_stage_fails_its_run_and_a_retry_extends_the_same_curve(log, client):
    def statuses():
        return [client.get_run(log(stage).mlflow_run_id).info.status for stage in ("sft", None)]

    with pytest.raises(ZeroDivisionError), log("sft") as sft:
        sft.record({"loss": 2.0}, 1)
        raise ZeroDivisionError
    assert statuses() == ["FAILED", "FAILED"]
    with log("sft") as retry:
        retry.begin_making("sft/key")
        retry.record({"loss": 1.0}, 2)
    assert statuses() == ["FINISHED", "RUNNING"]
    assert sorted(m.step for m in client.get_metric_history(sft.mlflow_run_id, "loss")) == [1, 2]


def test_pages_and_tables_are_attached_and_a_name_given_again_is_replaced(log, client, tmp_path):
    with log("data") as data:
        data.attach("report.html", "<p>old</p>")
        data.attach("kept/rows.json", [{"id": 0}])
        data.flush()
        data.attach("report.html", "<p>né \ud800</p>")
        data.attach("kept/rows.json", [{"id": 1}, {"id": 2, "text": "b"}])
    folder = Path(client.download_artifacts(data.mlflow_run_id, "", str(tmp_path)))
    assert (folder / "report.html").read_text("utf-8") == "<p>né ?</p>"
    table = json.loads((folder / "kept/rows.json").read_text())
    assert table == {"columns": ["id", "text"], "data": [[1, None], [2, "b"]]}
    listed = client.get_run(data.mlflow_run_id).data.tags["mlflow.loggedArtifacts"]
    assert json.loads(listed) == [{"path": "kept/rows.json", "type": "table"}]


def test_an_experiment_that_was_deleted_in_the_interface_takes_new_runs(log, client):
    client.delete_experiment(client.create_experiment("deleted"))
    with log(None, "deleted") as run:
        pass
    assert client.get_run(run.mlflow_run_id).info.status == "FINISHED"


def test_what_can_never_be_logged_holds_up_nothing_else(log, client, volume, caplog):
    with log("sft") as sft:
        sft.begin_making("sft/key")
        client.delete_run(sft.mlflow_run_id)
        volume.write(f"{WAITING}/0.json", '{"version": 2}')
        sft.record({"loss": 1.0}, 1)
    with log("draft") as draft:
        draft.record({"loss": 3.0}, 1)
    assert client.get_run(draft.mlflow_run_id).data.metrics == {"loss": 3.0}
    assert (len(volume.names(WAITING)), len(volume.names(REFUSED))) == (0, 2)
    assert caplog.text.count("was not logged") == 2
