"""What a round shows of itself: metrics, overall and by environment, and transcripts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from k3.chat import Renderer
from k3.rl.episode import Episode
from k3.rl.partial import RolloutGroup

BY_ENVIRONMENT = frozenset(
    {"success", "tokens", "reward", "over_budget", "groups_without_signal", "masked", "episode_kl"}
)
SHOWN_CHARACTERS = 20_000


@dataclass(frozen=True)
class GroupStats:
    """A group's part in the round's means, small enough to pass between ranks."""

    env: str
    sums: dict[str, tuple[float, int]]
    """A total and a count, by metric."""
    failure: str | None


def tally(group: RolloutGroup, index: int, measured: Mapping[str, Sequence[float]]) -> GroupStats:
    kept = group.kept
    trajectories = [episode.trajectory for episode in kept]
    written = sum(episode.written for episode in kept)
    versions = sum(sum(segment.versions) for t in trajectories for segment in t.segments)
    sums = {
        "success": (sum(t.reward for t in trajectories), len(kept)),
        "tokens": (sum(t.spent for t in trajectories), len(kept)),
        **{name: (sum(values), len(values)) for name, values in measured.items()},
        "length": (written, len(kept)),
        "entropy": (sum(t.entropy for t in trajectories), written),
        "staleness": (index * written - versions, written),
        "malformed": (sum(not all(t.parsed) for t in trajectories), len(kept)),
        "masked": (len(group.episodes) - len(kept), len(group.episodes)),
    }
    failures = (episode.trajectory.failure for episode in group.episodes)
    return GroupStats(_env(group), sums, next(filter(None, failures), None))


def means(tallies: Iterable[GroupStats]) -> dict[str, float]:
    """A mean over nothing is left out."""
    overall: dict[str, list[tuple[float, int]]] = defaultdict(list)
    by_env: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for own in tallies:
        for name, part in own.sums.items():
            overall[name].append(part)
            if name in BY_ENVIRONMENT:
                by_env[f"{own.env}/{name}"].append(part)
    totals = {
        name: [sum(column) for column in zip(*parts, strict=True)]
        for name, parts in (*overall.items(), *sorted(by_env.items()))
    }
    return {name: total / count for name, (total, count) in totals.items() if count}


def transcripts(groups: Sequence[RolloutGroup], chat: Renderer) -> str:
    """Of each environment: the best and the worst of its most uneven group, and a masked one."""
    by_env = defaultdict(list)
    for group in groups:
        by_env[_env(group)].append(group)
    shown = []
    for env, own in sorted(by_env.items()):
        ranked = [sorted(g.kept, key=lambda e: -e.trajectory.reward) for g in own if g.kept]
        uneven = max(
            ranked, key=lambda r: r[0].trajectory.reward - r[-1].trajectory.reward, default=[]
        )
        masked = [e for group in own for e in group.episodes if e.trajectory.failure]
        for episode in dict.fromkeys(uneven[:1] + uneven[-1:] + masked[:1]):
            shown.append(_transcript(env, episode, chat))
    return "\n\n".join(shown) + "\n"


def _env(group: RolloutGroup) -> str:
    source = group.episodes[0].assignment.problem.source
    return source.name.rpartition(":")[2] + (f"-{source.level}" if source.level > 1 else "")


def _transcript(env: str, episode: Episode, chat: Renderer) -> str:
    """The very tokens, markup and all."""
    trajectory, end = episode.trajectory, chat.decode(chat.stop_ids[:1])
    outcome = f"masked: {trajectory.failure}" if trajectory.failure else None
    text = "--- a new context\n".join(
        chat.decode(segment.tokens).replace(end, end + "\n") for segment in trajectory.segments
    )
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[…]\n{text[-SHOWN_CHARACTERS // 2 :]}"
    return (
        f"=== {env}, effort {episode.assignment.effort}, {trajectory.spent} tokens, "
        f"{outcome or f'reward {trajectory.reward:.3g}'}\n{text}"
    )
