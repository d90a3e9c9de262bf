import re

from k3.config.compute import Compute
from k3.pipeline.job import Job
from k3.records.store import Store, WorkFolder

TIMED = re.compile("second|peak_share|mfu")


class Killed(Exception):
    pass


class Bench:
    """Stands in for the runner: it keeps a stage's checkpoints, and all that the stage says."""

    def __init__(self, folder, **parents):
        self.folder, self.parents, self.out = folder, parents, folder / "out"
        self.curve, self.attached, self.warnings, self.shown = {}, {}, [], []

    def job(self, dies_at=None, **changes):
        def report(step, steps, metrics):
            if step == dies_at and metrics:
                raise Killed
            if metrics:
                self.curve[step] = {k: v for k, v in metrics.items() if not TIMED.search(k)}

        self.out.mkdir(parents=True, exist_ok=True)
        self.warnings.clear()
        compute = Compute(checkpoint_seconds=1e-9 if dies_at else 1e9)
        work = WorkFolder(Store(str(self.folder)).volume, "key")
        work.tidy()
        says = {"attach": self.attached.__setitem__, "warn": self.warnings.append}
        says["show"] = self.shown.append
        return Job("stage", 0, self.parents, self.out, compute, work, report, **says, **changes)
