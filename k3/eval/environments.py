"""Models in one domain: success, cost and pass@k, and what each stage gains over the one before."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from k3.config.evaluate import EvaluateConfig, PassAtKConfig
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import EFFORTS, Domain, Effort, TasksConfig
from k3.data.corpus import Split
from k3.envs import Env, Problem, Task
from k3.envs.task import env_class, tasks_of
from k3.eval.evaluator import Answers, EvalSet, Evaluated
from k3.eval.keys import env_labels, ks
from k3.eval.statistics import Sample, Values, aim, average, gain, ratio, share
from k3.records.message import Message, Picture
from k3.records.results import Finding, Score, Subject, Transcript, Turn

# One model in one domain: success and cost at each effort, and pass@k.


def eval_sets(tasks: TasksConfig, config: EvaluateConfig, count: int) -> list[EvalSet]:
    return [EvalSet(task, task.distinct(config.split, count)) for task in tasks_of(tasks)]


def by_environment(exam: EvalSet) -> dict[str, list[int]]:
    """The places of each environment's problems."""
    config = exam.task.config
    return {
        label: [i for i, problem in enumerate(exam.problems) if problem.source is source]
        for label, source in zip(env_labels(config), config.envs, strict=True)
    }


@dataclass(frozen=True)
class DomainScores:
    """A model, or three specialists, at each effort; and greedy at `max`."""

    domain: Domain
    sampled: dict[Effort, Answers]
    greedy: Answers

    @classmethod
    def of(cls, exam: EvalSet, candidate: Evaluated) -> "DomainScores":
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


def domain_samples(exam: EvalSet, marks: DomainScores) -> Iterator[Sample]:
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
    candidate: Evaluated, task: Task, split: Split, config: PassAtKConfig
) -> list[Sample]:
    problems = task.distinct(split, config.problems)
    repeated = EvalSet(task, [problem for problem in problems for _ in range(config.samples)])
    rewards = repeated.sit(candidate).success.reshape(len(problems), config.samples)
    return [
        Sample(f"pass@{k}/{task.domain}", f"{task.domain}: pass@{k} at max", best_of(rewards, k))
        for k in ks(config.samples)
    ]


# A few episodes to read.

CHARACTERS = 4000
TURNS = 40


def transcripts(exam: EvalSet, marks: DomainScores) -> Iterator[Transcript]:
    """Of each environment: its first problem at every effort, and its first failure at `max`."""
    for label, places in by_environment(exam).items():
        worst = min(places, key=lambda place: marks.sampled["max"].attempts[place].reward)
        for effort, answers in marks.sampled.items():
            for place in sorted({places[0], worst} if effort == "max" else {places[0]}):
                attempt = answers.attempts[place]
                turns = [_turn(message) for message in attempt.messages]
                if (more := len(turns) - TURNS) > 0:
                    turns[TURNS // 2 : -TURNS // 2] = [Turn("system", f"[{more} more turns]")]
                tokens = int(attempt.written)
                yield Transcript(marks.domain, label, effort, attempt.reward, tokens, tuple(turns))


def _turn(message: Message) -> Turn:
    parts = (message.content,) if isinstance(message.content, str) else message.content
    lines = ["".join(part if isinstance(part, str) else "[picture]" for part in parts)]
    lines += [
        f"{c.name}({json.dumps(c.arguments, ensure_ascii=False)})" for c in message.tool_calls
    ]
    return Turn(message.role, _cut("\n".join(filter(None, lines))), _cut(message.thinking))


def _cut(text: str) -> str:
    # A tool's output may hold half of a surrogate pair, which JSON in UTF-8 cannot.
    text, half = text.encode(errors="replace").decode(), CHARACTERS // 2
    return text if len(text) <= CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"


# Whether a model really looks: success with an environment's pictures, and with blank ones.


def _blank(message: Message) -> Message:
    if isinstance(message.content, str):
        return message
    parts = (p if isinstance(p, str) else Picture(np.zeros_like(p.frames)) for p in message.content)
    return replace(message, content=tuple(parts))


@dataclass(frozen=True)
class _Withheld(Problem):
    def start(self, sandbox: SandboxConfig | None = None) -> tuple[Env, list[Message]]:
        """The pictures that tools return are withheld too."""
        env, messages = super().start(sandbox)
        step = env.step
        vars(env)["step"] = lambda reply: replace(
            seen := step(reply), messages=tuple(map(_blank, seen.messages))
        )
        return env, [_blank(message) for message in messages]


def picture_samples(candidate: Evaluated, task: Task, split: Split, count: int) -> Iterator[Sample]:
    for label, source in zip(env_labels(task.config), task.config.envs, strict=True):
        if env_class(source.name).needs_vision:
            alone = Task(task.domain, task.config.model_copy(update={"envs": (source,)}))
            problems = alone.distinct(split, count)
            seen = EvalSet(alone, problems).sit(candidate)
            blind = EvalSet(alone, [_Withheld(p.source, p.content) for p in problems]).sit(
                candidate
            )
            key = f"vision/{task.domain}/{label}"
            yield Sample(f"{key}/seen", f"{label}: success", seen.success)
            yield Sample(f"{key}/withheld", f"{label}: success, picture withheld", blind.success)


# What SFT, each specialist and the student achieve in one domain, against each other.

PARSED = 0.95
SFT_SUCCESS = (0.15, 0.80)
RL_GAIN = 0.10
GAIN_KEPT = 0.80
SEEING = 0.80

_LONGER = {"high": (">", "low"), "max": (">=", "high")}


def with_targets(findings: Sequence[Finding]) -> list[Finding]:
    """Mean tokens must be ordered low < high <= max, and a model that has eyes must see."""
    values = {finding.key: finding.value for finding in findings}

    def aimed(finding: Finding) -> Finding:
        match finding.key.split("/"):
            case ["tokens", domain, effort] if effort in _LONGER:
                relation, less = _LONGER[effort]
                return aim(finding, relation, values[f"tokens/{domain}/{less}"])
            case ["vision", _, _, "seen"]:
                return aim(finding, ">=", SEEING)
        return finding

    return [aimed(finding) for finding in findings]


def sft_findings(marks: Sequence[DomainScores]) -> list[Finding]:
    replies = [p for m in marks for p in m.sampled["max"].parsed]
    findings = [aim(share("sft", "replies that parse", replies), ">=", PARSED)]
    for own in marks:
        sampled = aim(own.success("max").finding("sft"), ">=", SFT_SUCCESS[0])
        findings += [aim(sampled, "<=", SFT_SUCCESS[1]), own.greedy_success().finding("sft")]
    return _of_ancestors(findings)


def rl_findings(
    sft: DomainScores, specialists: DomainScores, budgets: Mapping[Effort, Values]
) -> list[Finding]:
    """`budgets` holds each problem's limit. SFT is asked for the same effort as its rival."""
    domain, after, before = sft.domain, specialists.success("max"), sft.success("max")
    findings = [
        after.finding("rl"),
        specialists.greedy_success().finding("rl"),
        aim(gain("rl", f"{domain}: gain over SFT at max", after.top, before.top), ">=", RL_GAIN),
        *with_targets([specialists.tokens(effort).finding("rl") for effort in EFFORTS]),
    ]
    for effort in EFFORTS[:-1]:
        ours, theirs = (
            marks.sampled[effort].success * (marks.sampled[effort].spent <= budgets[effort])
            for marks in (specialists, sft)
        )
        name = f"{domain}: success within {effort}'s budget"
        gained = gain("rl", f"{name}, gain over SFT", ours, theirs)
        findings += [share("rl", name, ours), aim(gained, ">", 0)]
    return _of_ancestors(findings)


def gain_kept(
    sft: Sequence[DomainScores],
    specialists: Sequence[DomainScores],
    student: Sequence[DomainScores],
) -> Finding:
    """The student's mean gain over SFT as a share of the `max` specialists'."""
    before, teachers, after = (
        np.concatenate([m.sampled["max"].success / len(m.greedy.success) for m in marks])
        for marks in (sft, specialists, student)
    )
    name = "share of the max specialists' gain kept"
    kept = ratio("distill", name, after - before, teachers - before, percent=True)
    if (teachers - before).sum() <= 0:
        kept = Finding("distill", f"{name} (they gained nothing)", 0, kept.n, percent=True)
    return aim(kept, ">=", GAIN_KEPT)


def scores(subject: Subject, marks: Iterable[DomainScores]) -> list[Score]:
    return [
        Score(subject, m.domain, e, m.success(e).finding(subject), m.tokens(e).finding(subject))
        for m in marks
        for e in EFFORTS
    ]


def _of_ancestors(findings: Iterable[Finding]) -> list[Finding]:
    """No gate may mistake them for the release's own."""
    return [replace(finding, key="") for finding in findings]
