"""Trains an EAGLE-3 draft on what the frozen target itself writes.

K3's is its MTP layer, fine-tuned. A published model gets a fresh one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from k3 import checkpoint
from k3.chat import load_renderer
from k3.checkpoint import hub
from k3.config.recipe import DraftConfig
from k3.data.shards import shuffled
from k3.envs.task import tasks_of
from k3.infer.builtin import BuiltinEngine
from k3.infer.engine import Engine
from k3.infer.site import open_engine
from k3.model import eagle
from k3.pipeline.graph import DraftSettings
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import Training, Validation, fit, player_of, save_model, validate
from k3.records.batch import Example
from k3.rl.rollout import Assignment, Player
from k3.train import Learner, Objective, loading
from k3.train.acceptance import Acceptance


def run(job: Job, settings: DraftSettings) -> Metrics:
    config, tasks, rng = settings.config, tasks_of(settings.tasks), Random(job.seed)
    efforts = settings.efforts or (None,)
    train = [
        Assignment(task, problem, rng.choice(efforts))
        for task in tasks
        for problem in task.sample(-(-config.episodes // len(tasks)), rng)
    ]
    dev = [
        Assignment(task, problem, rng.choice(efforts))
        for task in tasks
        for problem in task.distinct("dev", config.validation_problems)
    ]
    parent = job.parents["model"]
    if hub.is_published(parent):
        return _fresh_draft(job, config, train, dev)
    model, chat = loading.drafting(parent, job.compute, job.seed), load_renderer(parent)
    learner = Learner(model, config.optimizer, config.steps, job.compute)
    with player_of(learner, chat) as player:
        examples = _write(player, train, job.seed, config.temperature)
        held_out = _write(player, dev, job.seed, config.temperature)
    save = partial(save_model, job, model, chat, packed=settings.packed)
    return _fit(job, config, learner, Acceptance(config.unroll), examples, held_out, save)


def _fresh_draft(
    job: Job, config: DraftConfig, train: Sequence[Assignment], dev: Sequence[Assignment]
) -> Metrics:
    # Late, since `transformers` takes seconds to import.
    from k3.infer.hf import choose_decoder, require_draftable
    from k3.model.hf import TransformersLM
    from k3.train.eagle import DraftDistillation

    parent, compute = job.parents["model"], job.compute
    require_draftable(parent)
    model, chat = loading.frozen(parent, compute), load_renderer(parent)
    assert isinstance(model, TransformersLM)
    model.draft = None
    choose_decoder(model, drafting=True)  # It refuses a state that cannot be rolled back.
    world, objective = model.mesh.world, DraftDistillation(model, compute, config)
    engine: Engine
    if compute.engine.name == "builtin":
        engine = BuiltinEngine(model, compute, record=objective.record)
    else:
        engine = open_engine(model, compute)
    player = Player(engine, chat, compute.sandbox, ranks=world)
    examples = _write(player, train, job.seed, config.temperature)
    draft = objective.add_draft(examples, job.seed)
    held_out = _write(player, dev, job.seed, config.temperature)
    engine.close()

    def save(folder: Path) -> None:
        """The target's files are copied, so its weights keep their types and their packing."""
        if world.rank == 0:
            checkpoint.convert(parent, folder)
            draft.save(folder)
        world.wait()

    learner = Learner(model, config.optimizer, config.steps, compute)
    metrics = _fit(job, config, learner, objective, examples, held_out, save)
    if world.rank == 0 and (kept := eagle.load_draft(job.out, model)):
        draft.load_state_dict(kept.state_dict())  # With `keep: best`, an earlier step's.
    for weight in draft.parameters():
        world.broadcast(weight.data, 0)
    player = replace(player, engine=open_engine(model, compute, config.unroll))
    return metrics | _tokens_per_pass(player, dev, job.seed)


def _write(
    player: Player, assignments: Sequence[Assignment], seed: int, temperature: float
) -> list[Example]:
    return [trajectory.example() for trajectory in player.play(assignments, seed, temperature)]


def _fit(
    job: Job,
    config: DraftConfig,
    learner: Learner,
    objective: Objective,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    save: Callable[[Path], None],
) -> Metrics:
    def step(index: int) -> Metrics:
        size = config.batch_episodes
        drawn = shuffled(len(examples), index * size, size, job.seed)
        return learner.step(objective, [examples[i] for i in drawn])

    validation = Validation(lambda: validate(learner, objective, held_out))
    return fit(job, learner, Training(config.steps, step, save, config, validation))


def _tokens_per_pass(player: Player, dev: Sequence[Assignment], seed: int) -> Metrics:
    """Of greedy replies that are really decoded with the draft: in all, and by domain."""
    played = player.play(dev, seed, temperature=0)
    player.engine.close()
    groups = {"tokens_per_pass": played}
    for assignment, trajectory in zip(dev, played, strict=True):
        groups.setdefault(f"tokens_per_pass/{assignment.task.domain}", []).append(trajectory)
    return {
        name: sum(sum(t.sampled) for t in own) / passes
        for name, own in groups.items()
        if (passes := sum(t.passes for t in own))
    }
