"""One model on its own: the same measurements for `k3 eval` and for the `evaluate` stage."""

from collections.abc import Collection
from dataclasses import dataclass, field

from k3.config.evaluate import PARTS, EvaluateConfig, NeedleConfig
from k3.config.tasks import TasksConfig
from k3.envs.task import tasks_of
from k3.eval.benchmarks import benchmark_samples
from k3.eval.environments import Marks, domain_samples, exams_of, pass_at_k
from k3.eval.exam import Candidate, Exam, Examinee
from k3.eval.needle import Haystacks, asked, completed, needle_samples
from k3.eval.pictures import picture_samples
from k3.eval.remote import Remote
from k3.eval.sample import Sample


@dataclass(frozen=True)
class Profile:
    samples: list[Sample] = field(default_factory=list)
    marked: list[tuple[Exam, Marks]] = field(default_factory=list)
    haystacks: list[Haystacks] = field(default_factory=list)


def profile(
    subject: Examinee | Remote,
    tasks: TasksConfig,
    config: EvaluateConfig,
    parts: Collection[str] = PARTS,
) -> Profile:
    found = Profile()
    samples, split = found.samples, config.split
    with subject.playing() as candidate:
        for exam in exams_of(tasks, config, config.problems) if "environments" in parts else ():
            found.marked.append((exam, marks := Marks.of(exam, candidate)))
            samples += domain_samples(exam, marks)
        for task in tasks_of(tasks) if "pass@k" in parts else ():
            samples += (
                pass_at_k(candidate, task, split, config.pass_at_k) if config.pass_at_k else ()
            )
        for task in tasks_of(tasks) if "vision" in parts else ():
            samples += picture_samples(candidate, task, split, config.problems)
        if config.needle and "needle" in parts:
            found.haystacks.extend(_needle(subject, candidate, config.needle, split, tasks))
            samples += needle_samples(found.haystacks)
        if "benchmarks" in parts:
            samples += benchmark_samples(subject, candidate, config.active_benchmarks)
    return found


def _needle(
    subject: Examinee | Remote,
    candidate: Candidate,
    config: NeedleConfig,
    split: str,
    tasks: TasksConfig,
) -> list[Haystacks]:
    if isinstance(subject, Examinee) and config.method == "completion":
        return [completed(subject, lines, config, split) for lines in config.lines]
    room = tasks.general.max_tokens
    return [asked(candidate, lines, config, split, room) for lines in config.lines]
