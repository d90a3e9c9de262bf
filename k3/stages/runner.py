"""Runs one stage: finds its artifact in the store or makes it, and records what happened."""

import importlib
import time
from collections.abc import Mapping
from datetime import UTC, datetime

from k3.artifacts.lease import lease
from k3.artifacts.store import Store, contents, key_of
from k3.artifacts.work import Work
from k3.lineage.tracker import StageLog, stage_log
from k3.records.manifest import Manifest
from k3.records.outcome import Outcome
from k3.stages.identity import IMPORT, Step
from k3.stages.job import Job, Metrics
from k3.stages.journal import Journal
from k3.stages.progress import Progress, clock
from k3.stages.run import Run


def run_stage(run: Run, name: str) -> Run:
    """The run with this stage's outcome; unchanged if the run has no need of the stage."""
    if name in run.outcomes or (name not in run.plan.wanted and name not in run.plan.given):
        return run
    return run.after([_Attempt(run, name).finish()])


class _Attempt:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.plan, self.name = run, run.plan, name
        self.store = Store(run.plan.site.store_url)
        self.progress = Progress(name)

    def finish(self) -> Outcome:
        started, plan = time.monotonic(), self.plan
        step = plan.steps().get(self.name)
        parents = self._parents(step)
        manifests = {role: self.store.get(parent.address) for role, parent in parents.items()}
        if step is None:
            current = plan.given[self.name]
        else:
            current = f"{step.stage.name}/{key_of(plan.wanted[self.name], manifests)}"
        address = plan.kept.get(self.name, current)
        path, reused = self.store.volume.url(address), address != current

        tags = {"stage": self.name, "address": address, "path": path, "reused": str(reused)}
        tags |= {f"parent.{role}": parent.mlflow_run_id for role, parent in parents.items()}
        with stage_log(plan.site.mlflow_uri, self.run.mlflow_run_id, self.name, tags) as log:
            made = None
            if step and not reused and not self.store.find(address):
                made = self._make(step, address, manifests, log)
            manifest = self.store.get(address)
            self._log(manifest, log, cached=made is None)

        seconds = time.monotonic() - started
        found = "kept by --reuse" if reused else "cached"
        self.progress.say(f"done in {clock(seconds)}" if made else found)
        outcome = Outcome(
            name=self.name,
            key=manifest.key,
            address=address,
            path=path,
            parents=list(dict.fromkeys(parent.name for parent in parents.values())),
            cached=made is None,
            reused=reused,
            seconds=seconds,
            mlflow_run_id=log.run_id,
            metrics=manifest.metrics,
        )
        Journal(self.store.volume).add(self.run.id, outcome)
        return outcome

    def _parents(self, step: Step | None) -> dict[str, Outcome]:
        outcomes = self.run.outcomes
        if step is None:
            known = {outcome.address: outcome for outcome in outcomes.values()}
            addresses = self.store.get(self.plan.given[self.name]).parents
            return {role: known[address] for role, address in addresses.items() if address in known}
        return {
            role: outcomes[parent]
            for role, parent in step.stage.parents.items()
            if parent in outcomes or role not in step.stage.optional
        }

    def _make(
        self, step: Step, address: str, parents: Mapping[str, Manifest], log: StageLog
    ) -> Manifest | None:
        """None if another process made the artifact while this one waited for the lease."""
        store, progress, key = self.store, self.progress, address.partition("/")[2]
        # The keys were taken from the source when the run began. Loading all of it now keeps an
        # edit in mid-run from running under the key of the code before it.
        for later in self.plan.steps().values():
            importlib.import_module(later.module)

        def report(done: int, total: int, metrics: Metrics) -> None:
            progress.update(done, total, metrics)
            log.record(metrics, done)

        with lease(store.volume, key, lambda: progress.say("waiting for another run")), progress:
            if store.find(address):
                return None
            log.close_killed(address)
            log.describe(step.config)
            work = Work(store.volume, key)
            if work.resumes:
                progress.say("resuming from a checkpoint")
            job = Job(
                name=step.stage.name,
                seed=step.seed,
                parents={role: store.fetch(parent) for role, parent in parents.items()},
                out=work.out,
                compute=self.plan.site.compute,
                checkpoints=work,
                report=report,
                ancestry=store.ancestry(parents.values()),
                attach=log.attach,
            )
            metrics = importlib.import_module(step.module).run(job, **step.stage.settings)
            manifest = Manifest(
                stage=step.stage.name,
                key=key,
                identity=self.plan.wanted[self.name],
                parents={role: parent.address for role, parent in parents.items()},
                config=step.config,
                seed=step.seed,
                precision=step.precision,
                kernels=_kernels(step, job.compute.device),
                metrics={name: float(value) for name, value in metrics.items()},
                seconds=work.seconds,
                created=datetime.now(UTC),
                files=contents(work.out),
            )
            store.publish(work.out, manifest)
            work.discard()
        return manifest

    def _log(self, manifest: Manifest, log: StageLog, *, cached: bool) -> None:
        if cached:
            log.describe(manifest.config)
        log.tag("cached", cached)
        log.tag("kernels", manifest.kernels)
        log.record(manifest.metrics)
        if manifest.stage == "release" and self.plan.recipe:
            url = self.store.volume.url(manifest.address)
            log.register(self.plan.recipe.name, url, manifest.key)


def _kernels(step: Step, device: str) -> str | None:
    if step.stage.name == IMPORT or "k3/kernels/dispatch.py" not in step.sources():
        return None
    from k3.kernels.dispatch import describe

    return describe(device)
