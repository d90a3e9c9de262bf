"""One model on its own: the same measurements for `k3 eval` and for the `evaluate` stage."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from k3.config.evaluate import PARTS
from k3.config.tasks import DomainConfig, Effort
from k3.eval.benchmarks import benchmark_samples
from k3.eval.environments import DomainScores, image_samples, pass_at_k, repeated
from k3.eval.evaluator import EvalSet, Evaluated, LoadedModel
from k3.eval.needle import Haystacks, asked, completed, needle_samples
from k3.eval.plan import EvalPlan
from k3.eval.remote import Remote
from k3.eval.statistics import Sample

DomainEffort = tuple[str, Effort | None]
"""A domain and an effort."""


@dataclass(frozen=True)
class Profile:
    greedy: dict[DomainEffort, DomainScores] = field(default_factory=dict)
    sampled: dict[DomainEffort, DomainScores] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    haystacks: list[Haystacks] = field(default_factory=list)

    def play(
        self,
        model: Evaluated,
        eval_sets: Mapping[str, EvalSet],
        greedy: Iterable[DomainEffort],
        sampled: Iterable[DomainEffort],
    ) -> None:
        for cells, known in ((sampled, self.sampled), (greedy, self.greedy)):
            for domain, effort in (cell for cell in cells if cell not in known):
                own = DomainScores.of(eval_sets[domain], model, effort, greedy=known is self.greedy)
                known[domain, effort] = own


def profile(
    subject: LoadedModel | Remote,
    plan: EvalPlan,
    eval_sets: Mapping[str, EvalSet],
    parts: Collection[str] = PARTS,
) -> Profile:
    """All that is measured of a release, but for its loss on text."""
    found, config = Profile(), plan.settings.config
    samples, split = found.samples, config.split
    top = {domain: plan.efforts(domain)[-1] for domain in eval_sets}
    with subject.playing() as model:
        if eval_sets and "environments" in parts:
            every = [(d, effort) for d in eval_sets for effort in plan.efforts(d) if config.sampled]
            found.play(model, eval_sets, top.items(), every)
            for domain in eval_sets:
                played = (*found.sampled.values(), *found.greedy.values())
                samples += (s for own in played if own.domain == domain for s in own.samples())
            samples.append(repeated(found.greedy.values()))
        for domain, own in eval_sets.items():
            if config.pass_at_k and "pass@k" in parts:
                samples += pass_at_k(model, own.task, top[domain], split, config.pass_at_k)
            if "vision" in parts:
                samples += image_samples(model, own.task, top[domain], split, config.problems)
        if (needle := config.needle) and "needle" in parts:
            general = plan.settings.tasks.get("general")
            room = (
                general.max_tokens if general else DomainConfig.model_fields["max_tokens"].default
            )
            found.haystacks.extend(
                completed(subject, lines, needle, split)
                if isinstance(subject, LoadedModel) and needle.method == "completion"
                else asked(model, plan.efforts("general")[-1], lines, needle, split, room)
                for lines in needle.lines
            )
            samples += needle_samples(found.haystacks)
        if "benchmarks" in parts:
            samples += benchmark_samples(subject, model, plan.settings)
    return found
