"""One model in one domain: success, cost, pass@k, whether it looks, and episodes to read."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from k3.config.evaluate import PassAtKConfig
from k3.config.sandbox import SandboxConfig
from k3.config.tasks import Effort
from k3.data.corpus import Split
from k3.envs import Env, Problem, Task
from k3.envs.prompts import reward_names
from k3.envs.task import env_class
from k3.envs.text import repeats
from k3.eval.evaluator import Answers, EpisodeResult, EvalSet, Evaluated
from k3.eval.plan import REPEATS, ks, sampled_name
from k3.eval.statistics import Sample, Values, average
from k3.records.message import Image, Message
from k3.records.results import Transcript, Turn

CHARACTERS = 4000
TURNS = 40


def eval_sets(tasks: Iterable[Task], split: Split, count: int) -> dict[str, EvalSet]:
    return {task.domain: EvalSet(task, task.distinct(split, count)) for task in tasks}


def at(effort: Effort | None) -> str:
    return f" at {effort}" if effort else ""


@dataclass(frozen=True)
class DomainScores:
    """A model's answers in one domain, at one effort, greedy or at temperature 1."""

    eval_set: EvalSet
    effort: Effort | None
    greedy: bool
    answers: Answers

    @classmethod
    def of(
        cls, eval_set: EvalSet, model: Evaluated, effort: Effort | None, *, greedy: bool
    ) -> "DomainScores":
        return cls(eval_set, effort, greedy, eval_set.evaluate(model, effort, 0 if greedy else 1))

    @property
    def domain(self) -> str:
        return self.eval_set.task.domain

    @property
    def _name(self) -> str:
        return "greedy" if self.greedy else sampled_name(self.effort)

    def _measure(self, what: str, part: str = "") -> str:
        return f"{self.domain}{part}: {'greedy ' * self.greedy}{what}{at(self.effort)}"

    def episode(self, problem: Problem) -> EpisodeResult:
        return self.answers.attempts[self.eval_set.problems.index(problem)]

    def success(self) -> Sample:
        what = "reward" if self.eval_set.task.config.rewards else "success"
        key = f"success/{self.domain}/{self._name}"
        return Sample(key, self._measure(what), self.answers.success)

    def tokens(self) -> Sample:
        key = f"tokens/{self.domain}/{self._name}"
        return average(key, self._measure("tokens"), self.answers.spent)

    def samples(self) -> Iterator[Sample]:
        task, answers = self.eval_set.task, self.answers
        yield self.success()
        if len(task.sources) > 1:
            for label, places in self._by_source().items():
                key = f"success/{self.domain}/{label}/{self._name}"
                yield Sample(key, self._measure("success", f", {label}"), answers.success[places])
        if self.greedy and len(task.config.rewards) > 1:
            for name in reward_names(task.config.rewards):
                values = np.array([a.rewards.get(name) for a in answers.attempts], float)
                yield Sample(f"reward/{self.domain}/{name}", self._measure(name), values)
        counted = [self.tokens()]
        if not (self.greedy or task.config.rewards):
            key = f"tokens_per_success/{self.domain}/{self._name}"
            measure = self._measure("tokens a success")
            counted.append(Sample(key, measure, answers.written, answers.success))
        yield from (sample for sample in counted if not np.isnan(sample.top).any())

    def transcripts(self, *, failure: bool) -> Iterator[Transcript]:
        """Of each environment: its first problem, and with `failure` its first of least reward."""
        rewards = np.nan_to_num(self.answers.success, nan=np.inf)
        for label, places in self._by_source().items():
            worst = [min(places, key=lambda place: rewards[place])] * failure
            for attempt in (self.answers.attempts[place] for place in sorted({places[0], *worst})):
                turns = [turn_of(message) for message in attempt.messages]
                if (more := len(turns) - TURNS) > 0:
                    turns[TURNS // 2 : -TURNS // 2] = [Turn("system", f"[{more} more turns]")]
                about = self.domain, label, self.effort or ""
                yield Transcript(*about, attempt.reward, int(attempt.written), tuple(turns))

    def _by_source(self) -> dict[str, list[int]]:
        task, problems = self.eval_set.task, self.eval_set.problems
        sources = np.array([task.place_of(problem) for problem in problems])
        return {name: np.flatnonzero(sources == i).tolist() for i, name in enumerate(task.labels)}


def repeated(greedy: Iterable[DomainScores]) -> Sample:
    """Copying the request is the first reward hack that RL finds."""
    copies = [repeats(attempt.messages) for own in greedy for attempt in own.answers.attempts]
    return Sample(REPEATS, "replies that repeat the request", np.array(copies, float))


def turn_of(message: Message) -> Turn:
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
    model: Evaluated, task: Task, effort: Effort | None, split: Split, config: PassAtKConfig
) -> list[Sample]:
    problems = task.distinct(split, config.problems)
    often = EvalSet(task, [problem for problem in problems for _ in range(config.samples)])
    rewards = often.evaluate(model, effort, 1).success.reshape(len(problems), config.samples)
    return [
        Sample(
            f"pass@{k}/{task.domain}", f"{task.domain}: pass@{k}{at(effort)}", best_of(rewards, k)
        )
        for k in ks(config.samples)
    ]


def _blank(message: Message) -> Message:
    if isinstance(message.content, str):
        return message
    parts = (p if isinstance(p, str) else Image(np.zeros_like(p.frames)) for p in message.content)
    return replace(message, content=tuple(parts))


@dataclass(frozen=True)
class _Withheld(Problem):
    def start(self, sandbox: SandboxConfig | None = None) -> tuple[Env, list[Message]]:
        """The images that tools return are withheld too."""
        env, messages = super().start(sandbox)
        step = env.step
        vars(env)["step"] = lambda reply: replace(
            seen := step(reply), messages=tuple(map(_blank, seen.messages))
        )
        return env, [_blank(message) for message in messages]


def image_samples(
    model: Evaluated, task: Task, effort: Effort | None, split: Split, count: int
) -> Iterator[Sample]:
    """Whether a model really looks: success with an environment's images, and with blank ones."""
    for label, source in zip(task.labels, task.sources, strict=True):
        if env_class(source.name).needs_vision:
            alone = replace(task, config=task.config.model_copy(update={"envs": (source,)}))
            problems = alone.distinct(split, count)
            withheld = [_Withheld(p.source, p.content, p.timeout_seconds) for p in problems]
            seen, blind = (
                EvalSet(alone, p).evaluate(model, effort, 1) for p in (problems, withheld)
            )
            key = f"vision/{task.domain}/{label}"
            yield Sample(f"{key}/seen", f"{label}: success", seen.success)
            yield Sample(f"{key}/withheld", f"{label}: success, picture withheld", blind.success)
