"""What every training stage shares: loading its model, the training loop, and saving.

A stage that calls `fit` runs on all of the site's ranks, and each of them calls these together.
"""

import logging
import math
import shutil
import tempfile
import time
import uuid
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pydantic import BaseModel, ConfigDict

from k3 import checkpoint
from k3.chat import Renderer, load_renderer
from k3.checkpoint import state
from k3.checkpoint.write import copy_companions
from k3.config.model import LoRAConfig, ModelConfig
from k3.config.optimizer import LoopConfig, ReplayConfig
from k3.config.recipe import QATConfig
from k3.errors import UserError
from k3.infer.site import open_engine
from k3.infer.vllm import reusing_engines
from k3.model import K3, CausalLM, Quantization
from k3.model.device import peak_memory
from k3.model.lora import AdaptedPackedStack
from k3.model.moe import PackedStack
from k3.model.parallel.shard import meta_model_of
from k3.pipeline.job import Corrupt, Job, Metrics, Saved, Stopped
from k3.pipeline.models import KEPT_STEP, checkpoint_folder
from k3.records.batch import Example, Trajectory
from k3.records.storage import WEIGHT_FILES
from k3.rl.distillation import Replay, Teacher
from k3.rl.rollout import Assignment, Player
from k3.seeds import derive
from k3.train import Learner, Objective, loading
from k3.train.passes import run_passes

PROGRESS = "progress.json"


def new_model(job: Job, shape: ModelConfig) -> K3:
    return loading.fresh(shape, job.compute, job.seed)


def open_model(
    job: Job, *, qat: QATConfig | None = None, lora: LoRAConfig | None = None
) -> tuple[CausalLM, Renderer]:
    """This rank's shard of the parent model, ready to train."""
    folder = job.parents["model"]
    chat = load_renderer(folder)
    rounding = Quantization(weights=True, activations=qat.activations) if qat else False
    return loading.stored(folder, job.compute, job.seed, qat=rounding, lora=lora), chat


def starting_model(job: Job, model: CausalLM) -> Teacher:
    """A frozen copy of the parent, without the rounding that this stage may add."""
    frozen = loading.frozen(job.parents["model"], job.compute, master=False)
    return Teacher(frozen, job.compute, model.mesh.world)


def open_replay(
    job: Job, model: CausalLM, chat: Renderer, config: ReplayConfig | None
) -> Replay | None:
    return Replay.of(starting_model(job, model), chat, config, job.seed) if config else None


def save_model(
    job: Job, model: CausalLM, chat: Renderer, folder: Path, *, packed: bool = False
) -> None:
    """Packed experts stay packed, unless an adapter that no QAT rounds has moved them off MXFP4's
    grid. An imported licence stays with the weights."""
    world, modules = model.mesh.world, list(model.modules())
    moved = any(isinstance(m, AdaptedPackedStack) and not m.rounds for m in modules)
    packed |= any(world.gather(not moved and any(isinstance(m, PackedStack) for m in modules)))
    checkpoint.save(model, folder, packed=packed)
    if world.rank == 0:
        if "model" in job.parents:
            copy_companions(job.parents["model"], folder)
        chat.save(folder)


@contextmanager
def player_of(learner: Learner, chat: Renderer) -> Iterator[Player]:
    """For the weights as they are now. All ranks call this, and the player's `play`, together."""
    engine = open_engine(learner.for_engine(), learner.compute)
    yield Player(engine, chat, learner.compute.sandbox, ranks=learner.mesh.world)
    engine.close()


def play_validation(
    player: Player, dev: Sequence[Assignment], temperature: float
) -> dict[str, list[Trajectory]]:
    """By domain, on the same seeds each time. An episode that stays masked is left out."""
    own = player.episodes(dev, derive("validation"), temperature)
    shares = player.ranks.gather([(e.assignment.task.domain, e.trajectory) for e in own])
    by_domain = defaultdict(list)
    for domain, trajectory in (entry for share in shares for entry in share):
        if not trajectory.failure:
            by_domain[domain].append(trajectory)
    return by_domain


def validate(learner: Learner, objective: Objective, examples: Sequence[Example]) -> Metrics:
    """The objective's means over held-out examples, as `validation_loss` and so on."""
    with learner.model.frozen():
        sums = run_passes(learner.model, objective, examples, learner.compute).sums
    count = float(sums.pop("count", 0))
    return {f"validation_{name}": float(total) / count for name, total in sums.items() if count}


class Resumable(Protocol):
    """State besides the learner's. A rank saves files of its own names, and restores from all."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Validation:
    measure: Callable[[], Metrics]
    """Scores the development split under the weights as they are. All ranks get the same."""
    metric: str = "validation_loss"
    """The one of its metrics that says which weights are best."""
    best: Literal["lowest", "highest"] = "lowest"


@dataclass(frozen=True)
class Training:
    """A stage, as the training loop sees it."""

    steps: int
    step: Callable[[int], Metrics]
    """Its data and samples depend on its number alone, so a resumed run equals an unbroken one."""
    save: Callable[[Path], None]
    """Writes the model as it is into a folder, and leaves it fit to train on."""
    config: LoopConfig = LoopConfig()  # noqa: RUF009
    validation: Validation | None = None
    extra: Resumable | None = None
    warnings: Callable[[bool], Iterable[tuple[str, str]]] = lambda final: ()
    """Asked after each step, and told if it is the last. Each kind is passed on once."""


class _LoopState(BaseModel):
    """The loop's own state, which every checkpoint holds."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    version: Literal[1] = 1
    done: int = 0
    flops: float = 0.0
    metrics: Metrics = {}
    """Of the last step."""
    best_step: int | None = None
    best: Metrics = {}
    since_best: int = 0
    """Validations."""
    warnings: dict[str, str] = {}


def fit(job: Job, learner: Learner, training: Training) -> Metrics:
    """Trains from the last sound checkpoint, validates as it goes, and writes the stage's model.

    Returns the last step's metrics, with the validation of the weights that were kept.
    """
    with reusing_engines():
        return _TrainingLoop(job, learner, training).run()


def checkpoint_interval(model: CausalLM) -> float:
    """In seconds. A checkpoint writes and hashes 16 bytes a weight, which must stay a small part
    of the work."""
    weights = sum(weight.numel() for weight in meta_model_of(model).parameters())
    return min(max(30.0, weights / 500_000), 900.0)


class _TrainingLoop:
    def __init__(self, job: Job, learner: Learner, training: Training) -> None:
        self.job, self.learner, self.training, self.config = job, learner, training, training.config
        self.world, self.progress = learner.mesh.world, _LoopState()
        self.models: dict[int, Saved] = {}
        """Whole models among the stage's unfinished work, by step."""

    def run(self) -> Metrics:
        job, steps = self.job, self.training.steps
        if not self._resume() and (metrics := self._validate()):
            job.report(0, steps, metrics)
        saved = time.monotonic()
        interval = job.compute.checkpoint_seconds or checkpoint_interval(self.learner.model)
        while not self._finished():
            self._step()
            wishes = (job.stopping(), time.monotonic() - saved >= interval)
            stopping, due = map(any, zip(*self.world.gather(wishes), strict=True))
            stays = self._stays(self.progress.done)
            if (stopping or due or stays) and not self._finished():
                self._save_model()
                self._save_checkpoint()
                if stopping:
                    raise Stopped
                saved = time.monotonic()
        done = self.progress.done
        if self._stays(done) and (job.continuable or self._kept_step() != done):
            self._save_model()
        if job.continuable:
            self._save_checkpoint()
        return self._conclude()

    def _finished(self) -> bool:
        progress, patience = self.progress, self.config.patience or math.inf
        return progress.done >= self.training.steps or progress.since_best >= patience

    def _step(self) -> None:
        progress, steps = self.progress, self.training.steps
        progress.metrics = self.training.step(progress.done)
        progress.done += 1
        if progress.done % self.config.validate_every == 0 or progress.done == steps:
            progress.metrics |= self._validate()
        self.job.report(progress.done, steps, progress.metrics)
        for kind, text in self.training.warnings(self._finished()):
            if kind not in progress.warnings:
                progress.warnings[kind] = f"at step {progress.done}, {text}"
                self.job.warn(progress.warnings[kind])

    def _validate(self) -> Metrics:
        validation, progress = self.training.validation, self.progress
        # One rank's figures, since ranks that differed by a rounding might not stop together.
        metrics = self.world.first(validation.measure()) if validation else {}
        if not validation or validation.metric not in metrics:
            if self.config.needs_validation:
                raise UserError(
                    f"{self.job.name}: `keep: best` and patience need held-out data to validate "
                    "on, and this stage has none"
                )
            return metrics
        sign, name = 1 if validation.best == "highest" else -1, validation.metric
        progress.since_best += 1
        if not progress.best or sign * metrics[name] > sign * progress.best[name]:
            progress.best_step, progress.best, progress.since_best = progress.done, metrics, 0
            if self.config.keep == "best":
                self._save_model()
        return metrics

    def _stays(self, step: int) -> bool:
        every = self.config.save_every
        return bool(every and step and step % every == 0)

    def _kept_step(self) -> int:
        best = self.progress.best_step
        return best if self.config.keep == "best" and best is not None else self.progress.done

    def _conclude(self) -> Metrics:
        job, progress, kept = self.job, self.progress, self._kept_step()
        self.learner.check_weights()
        if kept == progress.done:
            self.training.save(job.out)
        for step, saved in self.models.items():
            if step == kept != progress.done:
                self._copy(saved, job.out)
            elif step != kept and self._stays(step):
                self._copy(saved, job.out / checkpoint_folder(step))
        if not kept:
            job.warn(
                "no step validated better than the starting model, so `keep: best` hands that on "
                "unchanged. Try another optimizer.lr, more data or more steps"
            )
        peaks = self.world.gather(peak_memory(self.learner.model.device))
        totals = {"flops": self.learner.meter.flops, "peak_memory": max(peaks)}
        totals |= {"steps": progress.done, KEPT_STEP: kept}
        return progress.metrics | (progress.best if kept != progress.done else {}) | totals

    def _copy(self, saved: Saved, folder: Path) -> None:
        for file in self._own_files(saved):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.job.checkpoints.fetch(saved, file), folder / file)

    def _own_files(self, model: Saved) -> list[str]:
        """The ranks divide the weights' files, and the first takes all others."""
        weights = sorted(file for file in model.files if Path(file).match(WEIGHT_FILES))
        others = [] if self.world.rank else sorted(model.files.keys() - weights)
        return others + weights[self.world.rank :: self.world.size]

    def _put(self, kind: str, write: Callable[[Path], None]) -> Saved:
        """Every rank writes a part."""
        self.learner.check_weights()
        name = self.world.first(f"{kind}-{self.progress.done}-{uuid.uuid4().hex[:8]}")
        files = self.world.gather(self.job.checkpoints.put(name, write))
        return Saved(name, dict(ChainMap(*files)))

    def _save_model(self) -> None:
        if self.progress.done not in self.models:
            self.models[self.progress.done] = self._put("model", self.training.save)

    def _save_checkpoint(self) -> None:
        """One commit makes it count, with the models that may still be asked for."""
        progress = self.progress
        progress.flops = self.learner.meter.flops

        def write(folder: Path) -> None:
            self.learner.save(folder)
            if self.training.extra:
                self.training.extra.save(folder)
            if self.world.rank == 0:
                (folder / PROGRESS).write_text(progress.model_dump_json())

        saved, wanted = self._put("checkpoint", write), (progress.done, self._kept_step())
        self.models = {s: m for s, m in self.models.items() if s in wanted or self._stays(s)}
        if self.world.rank == 0:
            self.job.checkpoints.commit(saved.name, saved.files, self.models)
        self.world.wait()

    def _resume(self) -> bool:
        """Nothing is restored until every rank has verified its files."""
        job, world = self.job, self.world
        for saved in world.first(job.checkpoints.saved() if world.rank == 0 else []):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                faults = [fault for fault in world.gather(self._fetch(saved, folder)) if fault]
                if not faults:
                    self._restore(saved, folder)
                    return True
            if world.rank == 0:
                logging.getLogger(__name__).warning(
                    "%s: a checkpoint is corrupt, so the stage goes on from before it: %s",
                    job.name,
                    faults[0],
                )
                job.checkpoints.drop(saved)
        return False

    def _fetch(self, saved: Saved, folder: Path) -> str | None:
        """Links into the folder what this rank needs. Returns what is wrong, if anything."""
        fetch = self.job.checkpoints.fetch

        def link(files: Iterable[str]) -> None:
            for file in files:
                (folder / file).symlink_to(fetch(saved, file).resolve())

        try:
            link(file for file in saved.files if not state.is_shard(file))
            link(self.learner.files(folder))
            best = _LoopState.model_validate_json((folder / PROGRESS).read_bytes()).best_step
            for step, model in saved.models.items():
                if self._stays(step) or (self.config.keep == "best" and step == best):
                    for file in self._own_files(model):
                        fetch(model, file)
        except Corrupt as fault:
            return str(fault)
        return None

    def _restore(self, saved: Saved, folder: Path) -> None:
        self.learner.restore(folder)
        if self.training.extra:
            self.training.extra.restore(folder)
        self.progress = _LoopState.model_validate_json((folder / PROGRESS).read_bytes())
        self.learner.meter.flops, self.models = self.progress.flops, dict(saved.models)
        for text in self.progress.warnings.values():
            self.job.warn(text)
