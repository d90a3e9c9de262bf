import math
from random import Random
from statistics import fmean

import pytest

from k3.lineage.log import POINTS, Recorder, read_curves
from k3.records.storage import Storage


@pytest.fixture
def volume(tmp_path):
    return Storage(str(tmp_path))


@pytest.mark.parametrize("steps", [1, POINTS, POINTS + 1, 9973])
def test_a_long_curve_keeps_the_means_of_runs_of_steps(volume, steps):
    rng = Random(steps)
    values = [rng.random() for _ in range(steps)]
    with Recorder(volume, "key") as recorder:
        for step, value in enumerate(values, 1):
            recorder.add(step, steps, {"loss": value})
    curve, start = read_curves(volume, "key")["loss"], 0
    assert min(steps, POINTS / 2) <= len(curve) <= POINTS
    for point in curve:
        assert point.mean == pytest.approx(fmean(values[start : point.step]))
        start = point.step
    assert start == steps


def test_a_resumed_stage_continues_its_curve_from_the_checkpoint(volume):
    with pytest.raises(KeyboardInterrupt), Recorder(volume, "key") as first:
        for step in (1, 2, 3, 4):
            first.add(step, 5, {"loss": math.inf if step == 1 else 9.0})
        raise KeyboardInterrupt
    with Recorder(volume, "key") as second:
        for step in (3, 4, 5):
            second.add(step, 5, {"loss": float(step)})
    curve = [point[:2] for point in read_curves(volume, "key")["loss"]]
    assert curve == [(1, math.inf), (2, 9), (3, 3), (4, 4), (5, 5)]


def test_damaged_curves_stop_no_stage(volume, caplog):
    volume.write("curves/key.json", '{"version": 2}')
    with Recorder(volume, "key") as recorder:
        recorder.add(1, 1, {"loss": 1.0})
    assert "left out" in caplog.text and len(read_curves(volume, "key")["loss"]) == 1
