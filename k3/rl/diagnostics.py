"""What training shows of itself: metrics, warnings in words, and transcripts."""

import json
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from k3.chat import Renderer
from k3.envs.task import PROMPTS, label
from k3.envs.text import repeats
from k3.records.batch import Segment
from k3.records.message import Message
from k3.rl.episode import Episode
from k3.rl.partial import RolloutGroup

BY_ENVIRONMENT = frozenset(
    {"success", "tokens", "reward", "over_budget", "groups_without_signal", "masked", "episode_kl"}
)


@dataclass(frozen=True)
class GroupStats:
    """A group's part in the step's means, small enough to pass between ranks."""

    env: str
    sums: dict[str, tuple[float, int]]
    """A total and a count, by metric."""
    failure: str | None


def group_stats(
    group: RolloutGroup, index: int, measured: Mapping[str, Sequence[float]]
) -> GroupStats:
    kept = group.kept
    trajectories = [episode.trajectory for episode in kept]
    written = sum(episode.written for episode in kept)
    versions = sum(sum(segment.versions) for t in trajectories for segment in t.segments)
    values: dict[str, list[float]] = defaultdict(list)
    for episode, t in zip(kept, trajectories, strict=True):
        own = {
            "success": t.reward,
            "tokens": t.spent,
            "length": episode.written,
            "malformed": not all(t.parsed),
            "truncated": not episode.allowance,
            "repeats": repeats(t.segments[0].messages),
            **{f"rewards/{name}": value for name, value in t.rewards.items()},
            **{f"logged/{name}": value for name, value in t.logged.items()},
        }
        for name, value in own.items():
            if isinstance(value, int | float):
                values[name].append(value)
    sums = {
        **{name: (float(sum(own)), len(own)) for name, own in {**values, **measured}.items()},
        "entropy": (sum(t.entropy for t in trajectories), written),
        "staleness": (index * written - versions, written),
        "masked": (len(group.episodes) - len(kept), len(group.episodes)),
    }
    failures = (episode.trajectory.failure for episode in group.episodes)
    return GroupStats(_env(group), sums, next(filter(None, failures), None))


def means(stats: Iterable[GroupStats]) -> dict[str, float]:
    """A mean over nothing is left out."""
    overall: dict[str, list[tuple[float, int]]] = defaultdict(list)
    by_env: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for own in stats:
        for name, part in own.sums.items():
            overall[name].append(part)
            if name in BY_ENVIRONMENT:
                by_env[f"{own.env}/{name}"].append(part)
    totals = {
        name: [sum(column) for column in zip(*parts, strict=True)]
        for name, parts in (*overall.items(), *sorted(by_env.items()))
    }
    return {name: total / count for name, (total, count) in totals.items() if count}


def _env(group: RolloutGroup) -> str:
    assignment = group.episodes[0].assignment
    source = assignment.problem.source
    return assignment.task.domain if source.name == PROMPTS else label(source)


WINDOW = 5
"""Steps over which a metric is averaged before it is warned of."""
MALFORMED, WITHOUT_SIGNAL, ENTROPY_LEFT = 0.5, 0.8, 0.2
HOPELESS = 0.9
"""While fewer replies are cut off, a reward soon teaches them to end, and the warning waits."""
REPEATS, REPEATS_RISE = 0.3, 0.15
STANDARD_ERRORS, VALIDATED = 3.0, 0.1
"""A rise of the training reward counts past so many, and validation must show this share."""


@dataclass
class Monitor:
    """Compares a stage's first steps with its latest, and says what has gone wrong."""

    steps: int = 0
    first: list[dict[str, float]] = field(default_factory=list)
    latest: list[dict[str, float]] = field(default_factory=list)
    group_rewards: list[list[float]] = field(default_factory=list)
    """Each group's mean, for the steps of `first` and then those of `latest`."""
    validations: list[float] = field(default_factory=list)
    validated_at: int = 0

    def add_step(self, metrics: Mapping[str, float], stats: Sequence[GroupStats]) -> None:
        self.steps += 1
        self.first = [*self.first, dict(metrics)][:WINDOW]
        self.latest = [*self.latest, dict(metrics)][-WINDOW:]
        sums = (own.sums["success"] for own in stats if "success" in own.sums)
        self.group_rewards.append([total / count for total, count in sums])
        del self.group_rewards[WINDOW:-WINDOW]

    def add_validation(self, success: float) -> None:
        self.validations.append(success)
        self.validated_at = self.steps

    def warnings(self, final: bool = False) -> Iterator[tuple[str, str]]:
        """Each with its kind. In a stage shorter than the window, some come only at its end."""
        start, now = _averaged(self.first), _averaged(self.latest)
        may_pass = _cut_off(now) and now["malformed"] < HOPELESS and self.steps < 3 * WINDOW
        if now["malformed"] > MALFORMED and (final or not may_pass):
            yield "malformed", _malformed(now)
        if (final or self.steps >= WINDOW) and now["groups_without_signal"] >= WITHOUT_SIGNAL:
            yield "no signal", _without_signal(now)
        if now["entropy"] < ENTROPY_LEFT * start["entropy"]:
            yield (
                "entropy",
                f"entropy has collapsed, from {start['entropy']:.2g} to {now['entropy']:.2g} nats "
                "a token, so the model has stopped exploring. If the reward can still rise, lower "
                "optimizer.lr, or set policy.entropy or policy.kl",
            )
        if now["repeats"] >= max(REPEATS, start["repeats"] + REPEATS_RISE):
            yield (
                "copying",
                f"replies are converging on copying the prompt: {now['repeats']:.0%} repeat it, up "
                f"from {start['repeats']:.0%}. This is likely reward hacking: read the "
                "transcripts, and make the reward refuse a reply that repeats the request",
            )
        if text := self._unvalidated():
            yield "validation", text

    def _unvalidated(self) -> str | None:
        if len(self.validations) < 2 or self.validated_at != self.steps or self.steps < 2 * WINDOW:
            return None
        before, after = (
            [reward for step in steps for reward in step]
            for steps in (self.group_rewards[:WINDOW], self.group_rewards[WINDOW:])
        )
        if min(len(before), len(after)) < 2:
            return None
        rise = fmean(after) - fmean(before)
        error = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
        first, last = self.validations[0], self.validations[-1]
        # Sampled replies that only catch up with the greedy ones have learnt nothing false.
        if rise <= STANDARD_ERRORS * error or fmean(after) <= last + error:
            return None
        if last - first > VALIDATED * rise:
            return None
        return (
            f"the training reward rose from {fmean(before):.3g} to {fmean(after):.3g}, while "
            f"validation went from {first:.3g} to {last:.3g}. The model may be memorising its "
            "prompts or hacking the reward: read the transcripts, add prompts, or set `keep: best`"
        )


def _averaged(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """NaN for a metric that no step has, which fails every comparison."""
    names = {name for metrics in steps for name in metrics}
    known = {name: fmean(metrics[name] for metrics in steps if name in metrics) for name in names}
    return defaultdict(lambda: math.nan, known)


def _cut_off(now: Mapping[str, float]) -> bool:
    return now["truncated"] >= now["malformed"] / 2


def _malformed(now: Mapping[str, float]) -> str:
    failing = f"{now['malformed']:.0%} of the episodes have a reply that does not parse"
    if _cut_off(now):
        return (
            f"{failing} as a whole turn, mostly because it is cut off at the domain's "
            "max_tokens. Raise that, or reward replies that end"
        )
    return f"{failing}. Teach the format first, with sft, or lower policy.temperature"


def _without_signal(now: Mapping[str, float]) -> str:
    if now["over_budget"] > 0.5:
        remedy = "Most responses are over budget: raise the budget"
    else:
        remedy = (
            f"The mean reward is {now['success']:.3g}. If that is full marks, use harder problems; "
            "if not, use easier ones, more samples, partial credit, or demonstrations in sft first"
        )
    return (
        f"{now['groups_without_signal']:.0%} of the groups have no signal, since all their "
        f"responses get the same reward. {remedy}"
    )


WIDTH = 88
SHOWN_CHARACTERS = 20_000


def sample(groups: Sequence[RolloutGroup]) -> str | None:
    """One episode, as its request and its last reply."""
    if not (episode := next((group.kept[0] for group in groups if group.kept), None)):
        return None
    first, last = episode.trajectory.segments[0], episode.trajectory.segments[-1]
    asked = next(
        (m for m in reversed(first.messages[: first.replies[0]]) if m.role == "user"), None
    )
    request = textwrap.shorten(_text(asked), 60, placeholder="…") if asked else ""
    reply = _text(last.messages[last.replies[-1]])
    return f"[reward {episode.trajectory.reward:.3g}] {request} → {reply}"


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


def _transcript(env: str, episode: Episode, chat: Renderer) -> str:
    trajectory, effort = episode.trajectory, episode.assignment.effort
    facts = [env, *([f"effort {effort}"] if effort else []), f"{episode.written} tokens"]
    facts += [
        f"masked: {trajectory.failure}" if trajectory.failure else f"reward {trajectory.reward:.3g}"
    ]
    facts += [f"{name} {v:.3g}" for name, v in trajectory.rewards.items() if v is not None]
    text = "\n--- a new context\n".join("\n".join(_turns(s)) for s in trajectory.segments)
    if not (all(trajectory.parsed) or episode.allowance):
        text += "\n--- cut off at max_tokens"
    elif not all(trajectory.parsed):
        last = trajectory.segments[-1]
        begins = len(last.sampled) - [*reversed(last.sampled), False].index(False)
        text += "\n" + _block("did not parse; its very tokens", chat.decode(last.tokens[begins:]))
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[…]\n    {text[-SHOWN_CHARACTERS // 2 :]}"
    heading = textwrap.fill(f"=== {', '.join(facts)}", WIDTH, subsequent_indent="    ")
    return f"{heading}\n{text}"


def _turns(segment: Segment) -> Iterator[str]:
    if segment.tools:
        yield _block("tools", ", ".join(tool.name for tool in segment.tools))
    for message in segment.messages:
        if message.thinking:
            yield _block(f"{message.role}, thinking", message.thinking)
        yield _block(message.role, _text(message))


def _text(message: Message) -> str:
    parts = (message.content,) if isinstance(message.content, str) else message.content
    said = "".join(part if isinstance(part, str) else "[image]" for part in parts)
    calls = (f"{c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in message.tool_calls)
    return "\n".join(filter(None, (said, *calls)))


def _block(speaker: str, text: str) -> str:
    """Indented, so that no line of a model's can pass for a speaker's name."""
    lines = (part for line in text.splitlines() for part in textwrap.wrap(line, WIDTH - 4) or [""])
    return "\n    ".join([f"{speaker}:", *lines])
