"""One model in one domain: success and cost at each effort, and pass@k."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import comb

import numpy as np

from k3.config.evaluate import EvaluateConfig, PassAtKConfig
from k3.config.tasks import EFFORTS, Domain, Effort, TasksConfig
from k3.data.splits import Split
from k3.envs import Task
from k3.envs.task import tasks_of
from k3.eval.exam import Answers, Candidate, Exam
from k3.eval.intervals import Values
from k3.eval.keys import env_labels, ks
from k3.eval.sample import Sample, average


def exams_of(tasks: TasksConfig, config: EvaluateConfig, count: int) -> list[Exam]:
    return [Exam(task, task.distinct(config.split, count)) for task in tasks_of(tasks)]


def by_environment(exam: Exam) -> dict[str, list[int]]:
    """The places of each environment's problems."""
    config = exam.task.config
    return {
        label: [i for i, problem in enumerate(exam.problems) if problem.source is source]
        for label, source in zip(env_labels(config), config.envs, strict=True)
    }


@dataclass(frozen=True)
class Marks:
    """A model, or three specialists, at each effort; and greedy at `max`."""

    domain: Domain
    sampled: dict[Effort, Answers]
    greedy: Answers

    @classmethod
    def of(cls, exam: Exam, candidate: Candidate) -> "Marks":
        sampled = {effort: exam.sit(candidate, effort) for effort in EFFORTS}
        return cls(exam.task.domain, sampled, exam.sit(candidate, temperature=0))

    def success(self, effort: Effort) -> Sample:
        measure = f"{self.domain}: success at {effort}"
        return Sample(f"success/{self.domain}/{effort}", measure, self.sampled[effort].success)

    def greedy_success(self) -> Sample:
        measure = f"{self.domain}: greedy success at max"
        return Sample(f"success/{self.domain}/greedy", measure, self.greedy.success)

    def tokens(self, effort: Effort) -> Sample:
        measure = f"{self.domain}: tokens at {effort}"
        return average(f"tokens/{self.domain}/{effort}", measure, self.sampled[effort].spent)

    def cost(self, effort: Effort) -> Sample:
        """All that was written, in failures too, for each success."""
        answers, measure = self.sampled[effort], f"{self.domain}: tokens a success at {effort}"
        key = f"tokens_per_success/{self.domain}/{effort}"
        return Sample(key, measure, answers.written, answers.success)


def domain_samples(exam: Exam, marks: Marks) -> Iterator[Sample]:
    yield from map(marks.success, EFFORTS)
    yield marks.greedy_success()
    if len(environments := by_environment(exam)) > 1:
        for label, places in environments.items():
            for effort, answers in marks.sampled.items():
                key = f"success/{marks.domain}/{label}/{effort}"
                measure = f"{marks.domain}, {label}: success at {effort}"
                yield Sample(key, measure, answers.success[places])
    counted = (*map(marks.tokens, EFFORTS), *map(marks.cost, EFFORTS))
    yield from (sample for sample in counted if not np.isnan(sample.top).any())


def best_of(rewards: Values, k: int) -> Values:
    """rewards: [problems, n] -> [problems]: the mean, over all subsets of k, of their best.

    For rewards of 0 and 1 this is the unbiased pass@k, 1 − C(n − c, k) / C(n, k).
    """
    n = rewards.shape[1]
    # The chance that a subset misses all of the c best, for each c.
    missed = [comb(n - c, k) / comb(n, k) for c in range(n + 1)]
    falling = -np.sort(-rewards)
    best: Values = -np.diff(falling, append=0) @ (1 - np.array(missed[1:]))
    return best


def pass_at_k(
    candidate: Candidate, task: Task, split: Split, config: PassAtKConfig
) -> list[Sample]:
    problems = task.distinct(split, config.problems)
    repeated = Exam(task, [problem for problem in problems for _ in range(config.samples)])
    rewards = repeated.sit(candidate).success.reshape(len(problems), config.samples)
    return [
        Sample(f"pass@{k}/{task.domain}", f"{task.domain}: pass@{k} at max", best_of(rewards, k))
        for k in ks(config.samples)
    ]
