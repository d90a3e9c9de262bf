"""What each stage asks of a model. An episode counts at its longest, `max_tokens`."""

from dataclasses import dataclass, replace
from typing import Literal

from k3.config.model import LoRAConfig
from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, EFFORTS
from k3.stages.names import SPECIALISTS, specialist_name

Trained = Literal["all", "adapters", "draft"]


@dataclass(frozen=True)
class Workload:
    longest: int
    """Tokens in the longest sequence."""
    trains: Trained | None = None
    """None for a stage that only samples, which runs on one device."""
    steps: int = 0
    tokens: int = 0
    """In one optimiser step."""
    mtp_passes: int = 0
    qat: bool = False
    sampled: int = 0
    """Tokens that the whole stage samples."""
    sequences: int = 0
    """The most that it asks the engine for at once."""
    copies: int = 0
    """Whole models that it samples from."""
    teachers: int = 0
    judges: int = 0
    """Reward models that score its samples."""


def workloads(recipe: Recipe) -> dict[str, Workload]:
    """By stage. Those that run no model are left out."""
    pretrain, sft, rl, distill = recipe.pretrain, recipe.sft, recipe.rl, recipe.distill
    lengths = {domain: recipe.tasks.of(domain).max_tokens for domain in DOMAINS}
    longest, one_of_each, qat = max(lengths.values()), sum(lengths.values()), sft.qat

    loads = {
        f"pretrain-{number}": Workload(
            phase.context,
            "all",
            phase.steps,
            pretrain.batch_tokens + phase.drill_tokens,
            mtp_passes=int(recipe.model.mtp and pretrain.mtp_weight > 0),
        )
        for number, phase in enumerate(pretrain.phases, 1)
    }
    exams = -(-sft.steps // sft.validate_every)
    loads["sft"] = Workload(
        longest,
        "adapters" if sft.lora else "all",
        sft.steps,
        sum(lengths[domain] * count for domain, count in sft.conversations.items()),
        qat=qat,
        sampled=exams * sft.validation_problems * one_of_each,
        sequences=sft.validation_problems,
        copies=1,
    )
    if judge := recipe.judge.reward_model if recipe.judge else None:
        pair = 2 * judge.max_tokens
        loads["reward-model"] = Workload(
            pair, "adapters" if judge.lora else "all", judge.steps, judge.batch_pairs * pair
        )
    measured = recipe.budgets.problems * recipe.budgets.samples
    loads["budgets"] = Workload(
        longest, qat=qat, sampled=measured * one_of_each, sequences=measured, copies=1
    )
    for domain in DOMAINS:
        for effort in reversed(EFFORTS):
            own = rl.specialist(domain, effort)
            episodes = (own.problems or rl.problems) * rl.samples
            load = _on_policy(lengths[domain], episodes, own.steps, rl.policy.updates, rl.lora, qat)
            loads[specialist_name(domain, effort)] = replace(load, judges=int(judge is not None))
    episodes = len(DOMAINS) * sum(distill.problems.values())
    lessons = _on_policy(
        -(-one_of_each // len(DOMAINS)),
        episodes,
        distill.steps,
        distill.policy.updates,
        distill.lora,
        qat,
    )
    loads["distill"] = replace(lessons, longest=longest, teachers=len(SPECIALISTS))
    loads["quantize"] = Workload(longest, qat=True, copies=1)
    draft, mean = recipe.draft, one_of_each // len(DOMAINS)
    loads["draft"] = Workload(
        longest,
        "draft",
        draft.steps,
        draft.batch_episodes * mean,
        mtp_passes=draft.unroll,
        sampled=draft.episodes * mean,
        sequences=draft.episodes,
        copies=1,
    )
    # The SFT model and the student at each effort, and each specialist in its own domain.
    problems = recipe.evaluate.problems
    sampled = problems * one_of_each * (3 * len(EFFORTS) + recipe.budgets.samples)
    loads["evaluate"] = Workload(longest, qat=qat, sampled=sampled, sequences=problems, copies=2)
    return loads


def _on_policy(
    length: int, episodes: int, rounds: int, updates: int, lora: LoRAConfig | None, qat: bool
) -> Workload:
    return Workload(
        length,
        "adapters" if lora else "all",
        rounds * updates,
        -(-episodes * length // updates),
        qat=qat,
        sampled=rounds * episodes * length,
        sequences=episodes,
        copies=1,
    )
