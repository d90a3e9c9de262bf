"""Runs one stage: finds its artifact in the store or makes it, and records what happened."""

import dataclasses
import importlib
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from k3.config.compute import Compute
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.errors import UserError
from k3.lineage.log import Recorder
from k3.lineage.outbox import Release
from k3.lineage.sources import public, read_sources, write_sources
from k3.local import ON_CLUSTER
from k3.pipeline.continuation import go_on, obstacle
from k3.pipeline.graph import SPECS
from k3.pipeline.job import Job, Metrics, Stopped, deferred
from k3.pipeline.keys import KeyedStage, admit_code, users_files
from k3.pipeline.progress import Progress, clock
from k3.pipeline.ranks import clean_device, run_apart, run_on_ranks
from k3.pipeline.run import Journal, Run
from k3.records.manifest import Identity, Manifest, Outcome
from k3.records.store import MANIFEST, Check, Store, WorkFolder, contents, key_of, lease

GLANCE_SECONDS = 10.0
SAMPLING_TIMEOUT_SECONDS = 6 * 3600.0


def run_stage(run: Run, name: str) -> Run:
    """The run with this stage's outcome; unchanged if the run has no need of the stage."""
    if name in run.outcomes or (name not in run.plan.wanted and name not in run.plan.given):
        return run
    admit_code(run.plan.recipe)
    # Only waiting and computing are cut short: a result is stored and logged whatever comes.
    with deferred() as stopping:
        outcome = _Attempt(run, name).finish()
        if stopping():
            raise Stopped
    return run.after([outcome])


class _Attempt:
    def __init__(self, run: Run, name: str) -> None:
        self.run, self.plan, self.name = run, run.plan, name
        self.store = Store(run.plan.site.store_url)
        self.progress = Progress(name)
        self.log = run.log(name)
        self.working_seconds = 0.0
        self.warnings: list[str] = []
        self.delivered: dict[str, str] = {}

    def finish(self) -> Outcome:
        started, plan, log = time.monotonic(), self.plan, self.log
        step = plan.steps().get(self.name)
        parents = self._parents(step)
        manifests = {role: self.store.get(parent.address) for role, parent in parents.items()}
        if step is None:
            current = plan.given[self.name]
        else:
            current = f"{step.stage.name}/{key_of(plan.wanted[self.name], manifests)}"
        address = plan.kept.get(self.name, current)
        path, reused = self.store.volume.url(address), address != current

        with log:
            log.tag(stage=self.name, address=address, path=path, reused=reused)
            log.descend_from({role: parent.name for role, parent in parents.items()})
            self._log_inputs(step, address, manifests)
            made = False
            if step and not reused and not self.store.find_whole(address):
                made = self._make(step, address, manifests)
            manifest = self.store.get(address)
            if not made:
                log.describe(manifest.config)
                log.found(address)
            log.tag(cached=not made, kernels=manifest.kernels, source=manifest.identity.source)
            log.conclude(manifest.metrics)
            if "config.json" in manifest.files:
                log.output_model(self.store.volume.url(""), manifest, self._release(manifest, path))

        seconds = time.monotonic() - started
        found = "kept by --reuse" if reused else "cached"
        self.progress.say(f"done in {clock(seconds)}" if made else found)
        outcome = Outcome(
            name=self.name,
            key=manifest.key,
            address=address,
            path=path,
            parents=list(dict.fromkeys(parent.name for parent in parents.values())),
            cached=not made,
            reused=reused,
            seconds=seconds,
            working_seconds=self.working_seconds,
            mlflow_run_id=log.mlflow_run_id,
            metrics=manifest.metrics,
            warnings=manifest.warnings,
        )
        Journal(self.store.volume).add(self.run.id, outcome)
        return outcome

    def _log_inputs(
        self, step: KeyedStage | None, address: str, parents: Mapping[str, Manifest]
    ) -> None:
        volume = self.store.volume
        identity = self.plan.wanted[self.name] if step else self.store.get(address).identity
        sources = read_sources(volume, identity)
        if step and not sources and (sources := step.inputs()):
            write_sources(volume, identity, sources)
        self.log.read_sources(sources)
        for parent in parents.values():
            if parent.stage in SPECS and SPECS[parent.stage].makes == "dataset":
                self.log.read_artifact(parent, volume.url(parent.address))

    def _release(self, manifest: Manifest, path: str) -> Release | None:
        if manifest.stage != "release" or not self.plan.recipe:
            return None
        failed = int(manifest.metrics.get("gates_failed", 0))
        gated = bool((self.plan.recipe.evaluate and self.plan.recipe.evaluate.gates) or failed)
        return Release(
            path=path, gates_failed=failed, gated=gated, ancestors=list(self.run.outcomes)
        )

    def _parents(self, step: KeyedStage | None) -> dict[str, Outcome]:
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

    def _make(self, step: KeyedStage, address: str, parents: Mapping[str, Manifest]) -> bool:
        """False if another process made the artifact while this one waited for the lease."""
        store, progress, key = self.store, self.progress, address.partition("/")[2]
        waiting = partial(progress.say, "waiting for another run")
        with deferred(0) as stopping, lease(store.volume, key, waiting) as check, progress:
            if found := store.find(address):
                if not (missing := store.missing(found)):
                    return False
                logging.getLogger(__name__).warning(
                    "%s lacks %s, so it is made again", store.volume.url(address), missing[0]
                )
                store.volume.remove(f"{address}/{MANIFEST}")
            if stopping():
                raise Stopped
            self._load_code()
            work = WorkFolder(store.volume, key)
            inputs = _Inputs(self.name, step, self.plan.wanted[self.name], work)
            self.log.describe(step.config)
            self.log.begin_making(address)
            Journal(store.volume).begin(self.run.id, self.name, address)
            try:
                work.begin()
                if work.saved():
                    progress.say("resuming from a checkpoint")
                elif work.has_results():
                    progress.say("resuming from saved results")
                elif step.stage.spec.trains and (how := go_on(store, step, parents, work)):
                    progress.say(how)
                metrics = self._compute(step, key, parents, check, inputs)
                inputs.verify()
            except BaseException as error:
                # What was half written may be what filled the disk.
                with suppress(OSError):
                    check()
                    inputs.drop_if_edited()
                    work.tidy()
                    store.volume.remove(address)
                if isinstance(error, KeyboardInterrupt):
                    error.add_note(self._what_is_kept(work))
                raise
            with deferred():
                manifest = Manifest(
                    stage=step.stage.name,
                    key=key,
                    identity=self.plan.wanted[self.name],
                    parents={role: parent.address for role, parent in parents.items()},
                    config=step.config,
                    seed=step.seed,
                    precision=step.precision,
                    kernels=_kernels(step, self._site(step).compute),
                    metrics={name: float(value) for name, value in metrics.items()},
                    warnings=self.warnings,
                    seconds=work.seconds,
                    created=datetime.now(UTC),
                    files=contents(work.out, self.delivered),
                )
                check()
                store.publish(work.out, manifest)
                # A checkpoint that is left over is the last step's, for a longer run to go on from.
                if obstacle(step) or not work.saved():
                    work.discard()
                else:
                    for earlier in work.saved()[1:]:
                        work.drop(earlier)
                    work.tidy()
        return True

    def _load_code(self) -> None:
        """The keys were taken when the run began. Loading all now keeps out an edit in mid-run."""
        for later in () if ON_CLUSTER else self.plan.steps().values():
            importlib.import_module(later.module)

    def _what_is_kept(self, work: WorkFolder) -> str:
        saved = [checkpoint.name.split("-")[1:2] for checkpoint in work.saved()]
        own = f"its checkpoint after step {''.join(saved[0])}" if saved else ""
        own = own or "its finished results" * work.has_results()
        finished = ", ".join(self.run.outcomes)
        kept = " and ".join(filter(None, (own, finished and f"the finished stages ({finished})")))
        again = f"resumes {self.name} from there" if own else f"starts {self.name} again"
        return f"{self.name} was stopped. Saved: {kept or 'nothing yet'}. The same command {again}."

    def _site(self, step: KeyedStage) -> Site:
        return self.plan.site.at(self.name, step.stage.spec.container)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.progress.say(f"warning: {text}")

    def _compute(
        self,
        step: KeyedStage,
        key: str,
        parents: Mapping[str, Manifest],
        check: Check,
        inputs: "_Inputs",
    ) -> Metrics:
        site, curves = self._site(step), Recorder(self.store.volume, key)

        def report(done: int, total: int, metrics: Metrics) -> None:
            check()
            inputs.glance()
            self.progress.update(done, total, metrics)
            self.log.record(metrics, done)
            curves.add(done, total, metrics)

        join = partial(_job, site, self.plan.recipe, step, key, dict(parents))
        job = join(verified=False)
        module, spec = importlib.import_module(step.module), step.stage.spec
        started = time.monotonic()
        with curves, deferred(site.grace_seconds if spec.resumes else 0) as stopping:
            job = dataclasses.replace(
                job,
                report=report,
                attach=self.log.attach,
                warn=self._warn,
                show=self.progress.show,
                delivered=self.delivered.update,
                stopping=stopping,
            )
            clean_device()
            if not spec.on_ranks:
                metrics: Metrics = module.run(job, step.stage.settings)
            elif site.compute.parallel.ranks == 1 and self._starts_ranks():
                metrics = run_apart(job, step.module, step.stage.settings, join)
            else:
                metrics = run_on_ranks(job, step.module, step.stage.settings, join)
        self.working_seconds = time.monotonic() - started
        return metrics

    def _starts_ranks(self) -> bool:
        """For any of the run's stages. On a cluster each has a process of its own."""
        meshes = (self.plan.site.at(name).compute.parallel for name in self.plan.wanted)
        return not ON_CLUSTER and any(mesh.ranks > 1 for mesh in meshes)


class _Inputs:
    """The user's files and code, which must be what the key says for as long as a stage works."""

    def __init__(self, name: str, step: KeyedStage, planned: Identity, work: WorkFolder) -> None:
        self._name, self._step, self._planned, self._work = name, step, planned, work
        self._stamps, self._sound = step.stamps(), work.saved()
        self._next = time.monotonic() + GLANCE_SECONDS
        self.verify()

    def verify(self) -> None:
        """By content too."""
        self._require_untouched()
        identity = self._step.identity()
        if identity.source != self._planned.source and ON_CLUSTER:
            raise UserError(
                f"{self._name}: this task's image holds other code than the one that planned the "
                "run; build all of the site's images from one commit"
            )
        if identity != self._planned:
            code = identity.settings == self._planned.settings
            places = users_files(self._step.code()).values() if code else self._step.paths()
            raise self._edited(" or ".join(public(str(place)) for place in places))

    def glance(self) -> None:
        """Cheap enough for every step, so that an edit does not show only after hours."""
        if (started := time.monotonic()) >= self._next:
            self._require_untouched()
            self._next = started + max(GLANCE_SECONDS, 100 * (time.monotonic() - started))

    def drop_if_edited(self) -> None:
        """Work that may have learnt from an edited file must never be resumed."""
        if self._touched():
            self._work.drop_results()
            for saved in self._work.saved():
                if saved not in self._sound:
                    self._work.drop(saved)

    def _require_untouched(self) -> None:
        saved = self._work.saved()
        if place := self._touched():
            raise self._edited(place)
        self._sound = saved

    def _touched(self) -> str | None:
        try:
            now = self._step.stamps()
        except UserError as error:  # It is gone, or half written.
            return str(error).partition(": ")[0]
        return next((p for p in now | self._stamps if now.get(p) != self._stamps.get(p)), None)

    def _edited(self, place: str) -> UserError:
        return UserError(
            f"{place} changed while the run was under way, so {self._name} stored no result; "
            "run again, which keeps every stage that does not read it"
        )


def _job(
    site: Site,
    recipe: Recipe | None,
    step: KeyedStage,
    key: str,
    parents: Mapping[str, Manifest],
    verified: bool = True,
) -> Job:
    """A stage's job in any of its processes. In a shared folder, one of them checks the parents."""
    admit_code(recipe)
    store = Store(site.store_url)
    work, trusted = WorkFolder(store.volume, key), verified and store.volume.is_local
    # One machine reads all of the weights, and is quicker to fetch them at once.
    lazily = step.stage.spec.on_ranks and site.compute.parallel.nodes > 1
    fetch = partial(store.fetch, lazily=lazily)
    return Job(
        name=step.stage.name,
        seed=step.seed,
        parents={
            role: store.volume.local(parent.address) if trusted else fetch(parent)
            for role, parent in parents.items()
        },
        out=work.out,
        compute=_patient(site.compute) if step.stage.spec.container == "sampling" else site.compute,
        checkpoints=work,
        report=lambda done, total, metrics: None,
        ancestry=store.ancestry(parents.values()),
        continuable=obstacle(step) is None,
    )


def _patient(compute: Compute) -> Compute:
    """Ranks that only sample work apart for hours, and the first to finish waits for the last."""
    seconds = max(compute.parallel.timeout_seconds, SAMPLING_TIMEOUT_SECONDS)
    parallel = compute.parallel.model_copy(update={"timeout_seconds": seconds})
    return compute.model_copy(update={"parallel": parallel})


def _kernels(step: KeyedStage, compute: Compute) -> str | None:
    """A stage without a model may run in an image that lacks the device's kernels."""
    if step.stage.spec.container == "data" or "k3/kernels/dispatch.py" not in step.code().files:
        return None
    from k3.kernels.dispatch import describe, select

    # On several ranks, this process has not computed anything itself.
    select(compute.kernels)
    return describe(compute.device)
