"""What RL and distillation share: the rounds, with their actors, checkpoints and transcripts."""

import logging

from k3.chat import Renderer
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig, RolloutsConfig
from k3.model import K3
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.training import fit, save_model
from k3.rl.diagnostics import transcripts
from k3.rl.driver import OnPolicy
from k3.rl.groups import PromptSampler
from k3.rl.hosts import open_hosts
from k3.train import Learner

TRANSCRIPT_ROUNDS = 25


def train_on_policy(
    job: Job,
    model: K3,
    chat: Renderer,
    curriculum: PromptSampler,
    rounds: int,
    policy: PolicyConfig,
    rollouts: RolloutsConfig,
    optimizer: OptimizerConfig,
) -> Metrics:
    learner = Learner(model, optimizer, rounds * policy.updates, job.compute)
    with open_hosts(job.compute.sandbox, job.compute.ray) as hosts:
        driver = OnPolicy(learner, chat, hosts, curriculum, policy, rollouts)

        def step(index: int) -> Metrics:
            metrics = driver.step(index)
            if index % TRANSCRIPT_ROUNDS == 0 or index + 1 == rounds:
                shown = transcripts(driver.latest, chat)
                job.attach(f"transcripts/round-{index + 1:05}.txt", shown)
            return metrics

        metrics = fit(job, learner, rounds, step, driver.rollouts)
    if not learner.optimizer.has_moved:
        logging.getLogger(__name__).warning(
            "%s learned nothing: in every group, all responses had the same reward", job.name
        )
    save_model(job, model, chat)
    return metrics
