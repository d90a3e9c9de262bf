"""From trajectories to examples with an advantage on each token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from k3.infer import Engine
from k3.records.batch import Example
from k3.records.trajectory import Trajectory

OVER_BUDGET = -1.0


def budgeted_reward(trajectory: Trajectory, budget: float) -> float:
    return OVER_BUDGET if trajectory.spent > budget else trajectory.reward


def against_group(group: Sequence[Trajectory], rewards: Sequence[float]) -> list[Example]:
    """Responses to one problem, each against their mean reward; none if all rewards are equal.

    Identical responses are trained once, with their count as the weight.
    """
    if len(set(rewards)) < 2:
        return []
    keys = [(tuple(t.tokens), reward) for t, reward in zip(group, rewards, strict=True)]
    counts, baseline, examples = Counter(keys), fmean(rewards), []
    for key, trajectory in dict(zip(keys, group, strict=True)).items():
        mask = np.array(trajectory.sampled[1:], np.float32)
        advantages = mask * (key[1] - baseline)
        examples.append(
            replace(trajectory.example(), weights=mask * counts[key], advantages=advantages)
        )
    return examples


def against_teacher(
    trajectories: Sequence[Trajectory], teacher: Engine, temperature: float, clip: float
) -> list[Example]:
    """MOPD: a token's advantage is clip(log π_teacher − log π_student), with no baseline."""
    examples = [trajectory.example() for trajectory in trajectories]
    # The teacher has routers of its own.
    scores = teacher.score([replace(e, experts=None) for e in examples], temperature)
    return [
        replace(
            example, advantages=(score - np.array(t.log_probs[1:], np.float32)).clip(-clip, clip)
        )
        for t, example, score in zip(trajectories, examples, scores, strict=True)
    ]
