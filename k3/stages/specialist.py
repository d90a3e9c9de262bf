"""Reinforcement learning of one specialist: one domain, at one effort."""

import logging
from statistics import fmean

from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import PolicyConfig
from k3.config.tasks import Domain, DomainConfig, Effort
from k3.data.shards import shuffled
from k3.envs import Task
from k3.records.trajectory import Trajectory
from k3.rl.advantages import OVER_BUDGET, against_group, budgeted_reward
from k3.rl.budgets import read_budgets
from k3.rl.driver import Groups, OnPolicy
from k3.rl.rollout import Assignment
from k3.seeds import derive
from k3.stages.job import Job, Metrics
from k3.stages.training import fit, open_model, save_model


def run(
    job: Job,
    domain: Domain,
    effort: Effort,
    task: DomainConfig,
    budget: float,
    steps: int,
    problems: int,
    samples: int,
    qat: bool,
    lora: LoRAConfig | None,
    policy: PolicyConfig,
    optimizer: OptimizerConfig,
) -> Metrics:
    model, chat = open_model(job, qat=qat, lora=lora)
    pool = read_budgets(job.parents["budgets"], domain)
    driver = OnPolicy(model, chat, policy, optimizer, steps, job.compute)

    def step(index: int) -> Metrics:
        drawn = [pool[i] for i in shuffled(len(pool), index * problems, problems, job.seed)]

        def judge(played: list[Trajectory]) -> tuple[Groups, Metrics]:
            rewards, groups = [], []
            for i, problem in enumerate(drawn):
                group = played[i * samples : (i + 1) * samples]
                rewards += [budgeted_reward(t, budget * problem.base) for t in group]
                groups.append(against_group(group, rewards[-samples:]))
            return groups, {
                "reward": fmean(rewards),
                "over_budget": fmean(reward == OVER_BUDGET for reward in rewards),
                "groups_without_signal": fmean(not group for group in groups),
            }

        once = [Assignment(Task(domain, task), b.problem, effort) for b in drawn]
        return driver.step(
            [a for a in once for _ in range(samples)], judge, derive(job.seed, index)
        )

    metrics = fit(job, driver.learner, steps, step)
    if not driver.learner.optimizer.has_moved:
        logging.getLogger(__name__).warning(
            "%s learned nothing: in every group, all responses had the same reward", job.name
        )
    save_model(job, model, chat)
    return metrics
