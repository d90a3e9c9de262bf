"""From trajectories to examples with an advantage on each token."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray

from k3.config.inputs import resolve
from k3.config.rl import PolicyConfig
from k3.errors import UserError
from k3.infer.engine import Engine
from k3.records.batch import Example, Trajectory

STD_FLOOR = 1e-4
"""Added to a group's standard deviation, as in TRL."""


def group_advantages(rewards: Sequence[float], policy: PolicyConfig) -> list[float]:
    """Of the responses to one problem. If all are zero, the group has no signal."""
    if policy.advantage and rewards:
        return _own_advantages(policy.advantage, rewards)
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    algorithm, mean, factor = policy.resolved, fmean(rewards), 1.0
    if algorithm.baseline == "leave-one-out":
        # r − (mean of the others) = (r − mean) · n / (n − 1)
        factor *= len(rewards) / (len(rewards) - 1)
    if algorithm.scale == "std":
        factor /= stdev(rewards) + STD_FLOOR
    return [(reward - mean) * factor for reward in rewards]


def _own_advantages(path: str, rewards: Sequence[float]) -> list[float]:
    returned = resolve(path, "policy.advantage")(list(rewards))
    try:
        advantages = [float(advantage) for advantage in returned]
    except (TypeError, ValueError):
        advantages = []
    if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
        raise UserError(
            f"policy.advantage: {path} must return a finite number for each reward; "
            f"for {list(rewards)} it returned {returned!r}"
        )
    return advantages


def group_examples(group: Sequence[Trajectory], advantages: Sequence[float]) -> list[Example]:
    """Responses with the same tokens and policy version are trained once, weighted by count."""
    keys = [(a, _sampling(trajectory)) for trajectory, a in zip(group, advantages, strict=True)]
    counts, examples = Counter(keys), []
    for key, trajectory in dict(zip(keys, group, strict=True)).items():
        for example in trajectory.examples():
            mask = example.weights
            assert mask is not None
            examples.append(replace(example, weights=mask * counts[key], advantages=mask * key[0]))
    return examples


def _sampling(trajectory: Trajectory) -> tuple[object, ...]:
    # A tool's image takes the same tokens whatever it shows.
    return tuple(
        (tuple(s.tokens), tuple(s.versions), tuple(pixels.tobytes() for pixels, _ in s.pictures))
        for s in trajectory.segments
    )


def log_probs_under(
    other: Engine, examples: Sequence[Example], temperature: float
) -> list[NDArray[np.float32]]:
    """Other weights route for themselves, so the sampler's experts are not replayed."""
    return other.score([replace(example, experts=None) for example in examples], temperature)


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
    theirs = log_probs_under(teacher, examples, temperature)
    ours = student.score(examples, temperature) if student else [e.log_probs for e in examples]
    return [
        replace(example, advantages=np.subtract(their, np.asarray(our)).clip(-clip, clip))
        for example, their, our in zip(examples, theirs, ours, strict=True)
    ]
