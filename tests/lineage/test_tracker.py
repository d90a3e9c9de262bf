import math
import sys

import pytest

from k3.lineage.tracker import connect, stage_log, start_run


@pytest.fixture
def parent(mlflow_uri):
    return start_run(mlflow_uri, "tracker", "run", {"sft": {"steps": 3, "sizes": [1, 2]}})


def test_parameters_are_named_as_set_names_them(mlflow_uri, parent):
    params = connect(mlflow_uri).get_run(parent).data.params
    assert params == {"sft.steps": "3", "sft.sizes.0": "1", "sft.sizes.1": "2"}


def test_a_curve_is_held_back_and_then_written_whole(mlflow_uri, parent):
    client = connect(mlflow_uri)
    with stage_log(mlflow_uri, parent, "sft", {}) as log:
        for step in range(1200):
            log.record({"loss (nats)": step / 2}, step)
        assert not client.get_run(log.run_id).data.metrics
    curve = client.get_metric_history(log.run_id, "loss _nats_")
    assert sorted((m.step, m.value) for m in curve) == [(step, step / 2) for step in range(1200)]


def test_a_run_and_its_model_are_logged_though_metrics_are_not_finite(mlflow_uri, parent):
    for _ in range(2):
        with stage_log(mlflow_uri, parent, "release", {}) as log:
            log.record({"a": math.nan, "b": math.inf}, 1)
            log.record({"a": math.nan})
            log.register("diverged", "/store/release/key", "key")
    client = connect(mlflow_uri)
    run = client.get_run(log.run_id)
    assert run.info.status == "FINISHED"
    assert math.isnan(run.data.metrics["a"]) and run.data.metrics["b"] >= sys.float_info.max
    [version] = client.search_model_versions("name = 'diverged'")
    assert version.source == "/store/release/key"


def test_a_failed_stage_keeps_its_curve_and_fails_its_run(mlflow_uri, parent):
    with pytest.raises(ZeroDivisionError), stage_log(mlflow_uri, parent, "sft", {}) as log:
        log.record({"loss": 1.0}, 1)
        raise ZeroDivisionError
    child, run = map(connect(mlflow_uri).get_run, (log.run_id, parent))
    assert (child.info.status, run.info.status) == ("FAILED", "FAILED")
    assert child.data.metrics == {"loss": 1.0}


def test_an_experiment_that_was_deleted_in_the_interface_takes_new_runs(mlflow_uri):
    client = connect(mlflow_uri)
    client.delete_experiment(client.create_experiment("deleted"))
    assert client.get_run(start_run(mlflow_uri, "deleted", "run", {})).info.status == "RUNNING"
