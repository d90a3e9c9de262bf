"""What RL and distillation share: the steps, with their actors, validation and transcripts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from statistics import fmean

from k3.chat import Renderer
from k3.config.rl import OnPolicyConfig
from k3.infer.builtin import BuiltinEngine
from k3.model import CausalLM
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import (
    Training,
    Validation,
    fit,
    open_replay,
    play_validation,
    save_model,
    starting_model,
)
from k3.records.batch import Trajectory
from k3.rl.diagnostics import sample, transcripts
from k3.rl.driver import OnPolicy
from k3.rl.groups import PromptSampler
from k3.rl.hosts import Hosts, open_hosts
from k3.rl.judges import Judge
from k3.rl.rollout import Assignment, Player
from k3.rl.samplers import Samplers, SamplerSetup, open_samplers
from k3.train import Learner

TRANSCRIPT_STEPS = 25


def train_on_policy(
    job: Job,
    model: CausalLM,
    chat: Renderer,
    sampler: PromptSampler,
    steps: int,
    config: OnPolicyConfig,
    dev: Sequence[Assignment],
    judge: Judge | None = None,
    rewards: Callable[[Sequence[Trajectory]], list[float]] = lambda played: [],
) -> Metrics:
    """`rewards` gives those of validation, where they are not the episodes' own."""
    policy, world = config.policy, model.mesh.world
    replay = open_replay(job, model, chat, config.replay)
    reference = BuiltinEngine(starting_model(job, model).model, job.compute) if policy.kl else None
    learner = Learner(model, config.optimizer, steps * policy.updates, job.compute)
    with _players(job, model, chat, policy.temperature) as players:
        driver = OnPolicy(learner, chat, players, sampler, config.rollouts, reference, replay)

        def step(index: int) -> Metrics:
            metrics = driver.step(index)
            if shown := sample(driver.latest):
                job.show(shown)
            if index % TRANSCRIPT_STEPS == 0 or index + 1 == steps:
                job.attach(f"transcripts/step-{index + 1:05}.txt", transcripts(driver.latest, chat))
            return metrics

        def validate() -> Metrics:
            player = Player(driver.awake(), chat, job.compute.sandbox, judge, world)
            by_domain = play_validation(player, dev, temperature=0)
            player.engine.sleep()
            if not (played := [trajectory for own in by_domain.values() for trajectory in own]):
                return {}
            success = fmean(trajectory.reward for trajectory in played)
            driver.monitor.add_validation(success)
            metrics = {
                "validation_reward": fmean(rewards(played) or [success]),
                "validation_success": success,
                "validation_length": fmean(sum(trajectory.sampled) for trajectory in played),
            }
            if len(by_domain) > 1:
                for domain, own in by_domain.items():
                    metrics[f"{domain}/validation_success"] = fmean(t.reward for t in own)
            return metrics

        training = Training(
            steps,
            step,
            partial(save_model, job, model, chat),
            config,
            Validation(validate, "validation_reward", "highest") if dev else None,
            extra=driver,
            warnings=driver.warnings,
        )
        metrics = fit(job, learner, training)
        driver.close()
        return metrics


def _players(
    job: Job, model: CausalLM, chat: Renderer, temperature: float
) -> AbstractContextManager[Hosts | Samplers]:
    site = job.compute
    if not site.ray.samplers:
        return open_hosts(site.sandbox, site.ray, site.env_threads)
    setup = SamplerSetup.of(job.parents["model"], model, chat, site, temperature)
    return open_samplers(setup, model.mesh.world)
