"""The training loop: validation, the best checkpoint, early stopping, and going on."""

from functools import partial

import pytest
import torch
from stage_bench import Bench, Killed

from k3 import checkpoint
from k3.config.optimizer import LoopConfig, OptimizerConfig
from k3.errors import UserError
from k3.pipeline.stages.training import Training, Validation, fit
from k3.records.batch import Example
from k3.train import Learner
from k3.train.next_token import NextToken

LOSSES = [5, 4, 2, 3, 2, 6, 1, 7]
"""On the development split, by step."""


@pytest.fixture
def train(tiny):
    def run(job, steps, losses=LOSSES, **keys):
        model = tiny(layers=2)
        learner = Learner(model, OptimizerConfig(lr=1e-2, warmup=0, final_lr=1), steps, job.compute)
        training = Training(
            steps,
            lambda index: learner.step(NextToken(), [Example([1, 2, 3, index])]),
            partial(checkpoint.save, model),
            LoopConfig(validate_every=1, **keys),
            Validation(lambda: {"validation_loss": losses[learner.done]} if losses else {}),
            warnings=lambda final: [("kind", f"step {learner.done} looks odd")],
        )
        return fit(job, learner, training)

    return run


@pytest.fixture
def after(train, tmp_path):
    """The weights of a plain run of so many steps."""

    def weights(steps):
        train((bench := Bench(tmp_path / f"plain-{steps}")).job(), steps)
        return bench.out

    return weights


def same(a, b):
    ours, theirs = (checkpoint.load(folder).state_dict() for folder in (a, b))
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_killed_stage_still_stops_early_and_hands_on_its_best_weights(train, after, tmp_path):
    bench, keys = Bench(tmp_path), {"keep": "best", "patience": 3, "save_every": 5}
    with pytest.raises(Killed):
        train(bench.job(dies_at=5), 7, **keys)
    metrics = train(bench.job(), 7, **keys)
    assert [point["validation_loss"] for point in bench.curve.values()] == LOSSES[:6]
    assert (metrics["steps"], metrics["kept_step"], metrics["validation_loss"]) == (5, 2, 2)
    assert same(bench.out, after(2)) and not same(bench.out, last := after(5))
    assert same(bench.out / "checkpoints/step-5", last)
    assert bench.warnings == ["at step 1, step 1 looks odd"]


def test_more_steps_go_on_from_a_finished_stage_and_end_as_one_long_run(train, after, tmp_path):
    bench = Bench(tmp_path)
    train(bench.job(continuable=True), 2, save_every=2)
    bench.curve.clear()
    train(bench.job(), 4, save_every=2)
    assert list(bench.curve) == [3, 4]
    assert same(bench.out, after(4)) and same(bench.out / "checkpoints/step-2", after(2))


def test_a_stage_that_only_gets_worse_keeps_its_start_and_says_so(train, tiny, tmp_path):
    train((bench := Bench(tmp_path)).job(), 2, losses=[1, 2, 3], keep="best")
    checkpoint.save(tiny(layers=2), tmp_path / "start")
    assert same(bench.out, tmp_path / "start")
    assert "no step validated better" in bench.warnings[-1]


def test_the_best_cannot_be_kept_without_held_out_data(train, tmp_path):
    with pytest.raises(UserError, match="need held-out data"):
        train((bench := Bench(tmp_path)).job(), 2, losses=None, keep="best")
    assert not bench.curve
