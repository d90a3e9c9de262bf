import errno
import re
import resource
import subprocess
import sys
from dataclasses import replace
from functools import partial

import faulty_stage
import on_ranks
import pytest
import torch
from faulty_stage import Fault, job_at
from on_ranks import compute

from k3 import checkpoint
from k3.checkpoint.shards import write_file
from k3.errors import UserError
from k3.pipeline.job import Stopped
from k3.pipeline.ranks import TRAINING, run_on_ranks

TWO = compute(expert=2, zero=2)


@pytest.fixture(scope="module")
def unbroken(parent):
    weights = on_ranks.train(parent, compute())[1]
    return {name: tensor for name, tensor in weights.items() if name != "loads"}


class Stage:
    def __init__(self, folder, parent, unbroken):
        self.folder, self.parent, self.unbroken = folder, parent, unbroken
        self.reported, self.attached = [], []

    def run(self, site, fault=Fault(), stop_after=None):  # noqa: B008
        attach = partial(job_at, self.folder, self.parent, site)
        self.reported.clear()
        self.job = replace(
            attach(),
            report=lambda step, *_: self.reported.append(step),
            attach=lambda *note: self.attached.append(note),
            stopping=lambda: stop_after is not None and len(self.reported) >= stop_after,
        )
        self.job.checkpoints.begin()
        settings = {"fault": fault, "marker": self.folder / "struck"}
        return run_on_ranks(self.job, "faulty_stage", settings, attach)

    def finish(self, *arguments):
        """Runs to the end, which must be that of an unbroken process. Returns the steps taken."""
        assert self.run(*arguments)["steps"] == 4
        weights = checkpoint.load(self.job.out).state_dict()
        torch.testing.assert_close(weights, self.unbroken, atol=1e-4, rtol=0)
        return self.reported

    def newest(self, file):
        return self.folder / "work/key" / self.job.checkpoints.saved()[0].name / file


@pytest.fixture
def stage(tmp_path, parent, unbroken):
    return Stage(tmp_path, parent, unbroken)


def test_a_worker_killed_in_mid_step_costs_that_step_alone(stage, caplog):
    assert stage.finish(TWO, Fault("kill-in-step")) == [1, 2, 3, 4]
    assert "rank 1 was killed by SIGKILL" in caplog.text
    assert stage.attached == [("note.txt", "from rank 0")]


def test_a_kill_in_mid_save_leaves_the_checkpoint_before(stage):
    assert stage.finish(TWO, Fault("kill-in-save")) == [1, 2, 3, 3, 4]


def test_a_worker_that_keeps_dying_stops_the_stage_which_resumes_on_more_ranks(stage):
    with pytest.raises(ChildProcessError, match="rank 1 was killed by SIGKILL"):
        stage.run(compute(data=2, restarts=1), Fault("kill-in-step", always=True))
    assert stage.finish(compute(context=2, pipeline=2)) == [3, 4]


def test_a_loss_that_is_not_finite_on_one_rank_stops_all_and_spoils_no_checkpoint(stage):
    with pytest.raises(UserError, match="step 3: the gradient is nan, so training has diverged"):
        stage.run(compute(pipeline=2), Fault("nan"))
    assert stage.finish(compute()) == [3, 4]


def test_weights_that_are_not_finite_are_never_saved(stage):
    with pytest.raises(UserError, match=r"step 4: layers\.7\..*experts\.w1\.weight is not finite"):
        stage.run(TWO, Fault("spoilt-expert", step=3))
    assert stage.finish(compute()) == [4]


def test_a_ranks_own_error_is_raised_not_that_of_the_ranks_that_waited_for_it(stage):
    with pytest.raises(ZeroDivisionError, match=r"(?s)On rank 1:.*in_mid_step"):
        stage.run(TWO, Fault("bug", step=0))


@pytest.mark.parametrize("damage", ["flip", "cut", "lose", "index"])
def test_a_corrupt_newest_checkpoint_gives_way_to_the_one_before(stage, caplog, damage):
    with pytest.raises(Stopped):
        stage.run(compute(), stop_after=3)
    path = stage.newest("weights.json" if damage == "index" else "weights-00000.safetensors")
    content = path.read_bytes()
    path.unlink()
    if damage != "lose":
        path.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flip" else b""))
    assert stage.finish(compute()) == [3, 4]
    assert "a checkpoint is corrupt" in caplog.text and path.name in caplog.text


def test_a_file_that_only_one_rank_reads_is_corrupt_for_all(stage):
    with pytest.raises(UserError):
        stage.run(TWO, Fault("nan", step=3))
    path = stage.newest("optimizer-00001.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert stage.finish(TWO) == [3, 4]


def test_with_no_sound_checkpoint_the_stage_starts_again(stage):
    with pytest.raises(Stopped):
        stage.run(compute(), stop_after=2)
    for path in stage.folder.glob("work/key/*/weights-00000.safetensors"):
        path.write_bytes(b"")
    assert stage.finish(compute()) == [1, 2, 3, 4]


def test_a_request_to_stop_reaches_the_ranks_which_save_first(stage):
    with pytest.raises(Stopped):
        stage.run(TWO, stop_after=0)
    taken = list(stage.reported)
    assert taken + stage.finish(compute()) == [1, 2, 3, 4]


def test_ranks_that_torchrun_started_serve_the_first(ranks, stage):
    attach = partial(job_at, stage.folder, stage.parent, compute(expert=2, pipeline=2, nodes=2))
    metrics, *others = ranks(faulty_stage.as_under_torchrun, attach)
    assert (metrics["steps"], others) == (4, [None] * 3)
    weights = checkpoint.load(attach().out).state_dict()
    torch.testing.assert_close(weights, stage.unbroken, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (compute(data=2, nodes=2), "must be started on each machine by torchrun"),
        (TWO.model_copy(update={"device": "cuda:1"}), "must be cuda, with a GPU for each"),
    ],
)
def test_a_site_that_cannot_be_started_is_refused(stage, site, message):
    with pytest.raises(UserError, match=message):
        stage.run(site)


def test_exactly_the_stages_that_fit_a_model_run_on_the_ranks(checkout):
    files = (checkout / "k3/pipeline/stages").glob("*.py")
    fitting = {
        f.stem for f in files if re.search(r"\b(fit|train_on_policy)\(\s*job,", f.read_text())
    }
    assert {f"k3.pipeline.stages.{name}" for name in fitting - {"on_policy"}} == TRAINING


def test_one_rank_never_imports_deepspeed():
    program = (
        "import sys; sys.path[:] = sys.argv[1:]; import on_ranks as r\n"
        "import k3.pipeline.stages.training\n"
        "site = r.compute(); model = r.loading.fresh(r.SHAPE, site, 0)\n"
        "r.Training().step(r.Learner(model, r.OPTIMIZER, 1, site), 2)\n"
        "assert 'deepspeed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, *sys.path], check=True)


def test_a_shard_that_does_not_fit_the_disk_is_an_os_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="shard") as caught:
            write_file({"x": torch.zeros(2**20)}, tmp_path / "shard")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
