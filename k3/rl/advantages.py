"""From trajectories to examples with an advantage on each token."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from k3.infer.engine import Engine
from k3.records.batch import Example, Trajectory

OVER_BUDGET = -1.0


def budgeted_reward(trajectory: Trajectory, budget: float) -> float:
    return OVER_BUDGET if trajectory.spent > budget else trajectory.reward


def against_group(group: Sequence[Trajectory], rewards: Sequence[float]) -> list[Example]:
    """Responses to one problem, each against their mean reward; none if all rewards are equal.

    Responses with the same tokens from the same weights are trained once, weighted by their count.
    """
    if len(set(rewards)) < 2:
        return []
    keys = [(reward, _sampling(t)) for t, reward in zip(group, rewards, strict=True)]
    counts, baseline, examples = Counter(keys), fmean(rewards), []
    for key, trajectory in dict(zip(keys, group, strict=True)).items():
        for example in trajectory.examples():
            mask = example.weights
            assert mask is not None
            advantages = mask * (key[0] - baseline)
            examples.append(replace(example, weights=mask * counts[key], advantages=advantages))
    return examples


def _sampling(trajectory: Trajectory) -> tuple[object, ...]:
    # A tool's picture takes the same tokens whatever it shows.
    return tuple(
        (tuple(s.tokens), tuple(s.versions), tuple(pixels.tobytes() for pixels, _ in s.pictures))
        for s in trajectory.segments
    )


def against_teacher(
    examples: Sequence[Example],
    teacher: Engine,
    temperature: float,
    clip: float,
    student: Engine | None = None,
) -> list[Example]:
    """MOPD: a token's advantage is clip(log π_teacher − log π_student), with no baseline.

    Give `student` if its weights have changed since it sampled some of the tokens.
    """
    # The teacher has routers of its own.
    theirs = teacher.score([replace(e, experts=None) for e in examples], temperature)
    ours = student.score(examples, temperature) if student else [e.log_probs for e in examples]
    return [
        replace(example, advantages=np.subtract(their, np.asarray(our)).clip(-clip, clip))
        for example, their, our in zip(examples, theirs, ours, strict=True)
    ]
