"""Whether a model really looks: success with an environment's pictures, and with blank ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from k3.config.sandbox import SandboxConfig
from k3.data.splits import Split
from k3.envs import Env, Problem, Task
from k3.envs.task import env_class
from k3.eval.exam import Candidate, Exam
from k3.eval.keys import env_labels
from k3.eval.sample import Sample
from k3.records.message import Message, Picture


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


def picture_samples(candidate: Candidate, task: Task, split: Split, count: int) -> Iterator[Sample]:
    for label, source in zip(env_labels(task.config), task.config.envs, strict=True):
        if env_class(source.name).needs_vision:
            alone = Task(task.domain, task.config.model_copy(update={"envs": (source,)}))
            problems = alone.distinct(split, count)
            seen = Exam(alone, problems).sit(candidate)
            blind = Exam(alone, [_Withheld(p.source, p.content) for p in problems]).sit(candidate)
            key = f"vision/{task.domain}/{label}"
            yield Sample(f"{key}/seen", f"{label}: success", seen.success)
            yield Sample(f"{key}/withheld", f"{label}: success, picture withheld", blind.success)
