"""Reinforcement learning of one specialist: one domain, at one effort."""

from k3.config.model import LoRAConfig
from k3.config.optimizer import OptimizerConfig
from k3.config.rl import JudgeConfig, PolicyConfig, RolloutsConfig
from k3.config.tasks import Domain, DomainConfig, Effort
from k3.envs import Task
from k3.pipeline.job import Job, Metrics
from k3.pipeline.stages.on_policy import train_on_policy
from k3.pipeline.stages.training import open_model
from k3.rl.budgets import read_budgets
from k3.rl.groups import Rewards
from k3.rl.judges import open_judge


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
    rollouts: RolloutsConfig,
    judge: JudgeConfig | None,
    optimizer: OptimizerConfig,
) -> Metrics:
    model, chat = open_model(job, qat=qat, lora=lora)
    own = Task(domain, task)
    pool = read_budgets(job.parents["budgets"], own)
    opened = open_judge(judge, job.compute, job.parents.get("judge"))
    judging = (opened, judge) if opened and judge else None
    curriculum = Rewards(own, effort, pool, budget, problems, samples, job.seed, judging)
    return train_on_policy(job, model, chat, curriculum, steps, policy, rollouts, optimizer)
