"""Whether a model really looks: success with an environment's pictures, and with blank ones."""

from dataclasses import dataclass, replace

import numpy as np

from k3.data.splits import Split
from k3.envs import Env, Problem, Task
from k3.envs.task import env_class
from k3.eval.exam import Exam
from k3.eval.intervals import aim, share
from k3.records.finding import Finding
from k3.records.message import Message, Picture
from k3.rl.rollout import Player

SEEING = 0.80


def _blank(message: Message) -> Message:
    if isinstance(message.content, str):
        return message
    parts = (p if isinstance(p, str) else Picture(np.zeros_like(p.frames)) for p in message.content)
    return replace(message, content=tuple(parts))


@dataclass(frozen=True)
class _Withheld(Problem):
    def start(self) -> tuple[Env, list[Message]]:
        env, messages = super().start()
        return env, [_blank(message) for message in messages]


def picture_findings(
    stage: str, player: Player, task: Task, split: Split, count: int
) -> list[Finding]:
    findings = []
    for source in task.config.envs:
        if env_class(source.name).needs_vision:
            alone = Task(task.domain, task.config.model_copy(update={"envs": (source,)}))
            problems = alone.distinct(split, count)
            seen = Exam(alone, problems).sit(player)
            blind = Exam(alone, [_Withheld(p.source, p.content) for p in problems]).sit(player)
            findings += [
                aim(share(stage, f"{source.name}: success", seen.success), ">=", SEEING),
                share(stage, f"{source.name}: success, picture withheld", blind.success),
            ]
    return findings
