"""What the `evaluate` stage will measure, and the keys of its scores, known before any model is."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from k3.config.evaluate import EvaluateSettings, ModelStage
from k3.config.tasks import EFFORTS, Effort
from k3.envs.prompts import reward_names
from k3.envs.task import Task, env_class

BITS_PER_BYTE = "bits_per_byte"
CENTRED_MEAN = "benchmarks"
DRAFT_SPEED = "draft/tokens_per_pass"
REPEATS = "repeats"
TEXT_LOSS = "text_loss"


@dataclass(frozen=True)
class EvalPlan:
    settings: EvaluateSettings
    models: dict[str, ModelStage]
    """Those at hand, parents first. A workflow that starts in the middle has fewer."""

    @classmethod
    def of(cls, settings: EvaluateSettings, present: Collection[str] | None = None) -> Self:
        models = (m for m in settings.models if present is None or m.name in present)
        return cls(settings, {model.name: model for model in models})

    def first(self, kind: str) -> ModelStage | None:
        return next((model for model in self.models.values() if model.kind == kind), None)

    def ancestors(self, model: ModelStage) -> list[ModelStage]:
        """Nearest first. A model that is only pretrained answers no request, and is left out."""
        start = self.models.get(model.start or "")
        return [start, *self.ancestors(start)] if start and start.kind != "pretrain" else []

    def start(self, model: ModelStage) -> ModelStage | None:
        return next(iter(self.ancestors(model)), None)

    def common_start(self, specialist: ModelStage) -> ModelStage | None:
        """Where a domain's specialists began, if one went on from another."""
        return next((m for m in self.ancestors(specialist) if m.kind != "specialist"), None)

    @property
    def released(self) -> ModelStage:
        return self.models[self.settings.released]

    @property
    def final(self) -> ModelStage:
        """The last stage that changes the release's replies, which a draft does not."""
        return next(m for m in (self.released, *self.ancestors(self.released)) if m.kind != "draft")

    @property
    def origin(self) -> ModelStage | None:
        """What the release is set beside: the base, or else the first model that could answer."""
        return next(reversed(self.ancestors(self.final)), None)

    @property
    def scored(self) -> list[ModelStage]:
        return [m for m in self.models.values() if m.kind not in ("pretrain", "draft")]

    def efforts(self, domain: str) -> tuple[Effort | None, ...]:
        """From the lowest up."""
        own = {
            m.effort for m in self.settings.models if m.kind == "specialist" and m.domain == domain
        }
        asked = own or set(self.settings.efforts)
        return tuple(effort for effort in EFFORTS if effort in asked) or (None,)

    def concerns(self, model: ModelStage) -> dict[str, Effort | None]:
        """The domains on which a model is compared with its start, each with the effort."""
        if model.kind == "specialist" and model.domain:
            return {model.domain: model.effort}
        domains = [model.domain] if model.domain else self.settings.tasks
        return {domain: self.efforts(domain)[-1] for domain in domains}

    def specialist(self, domain: str, effort: Effort | None) -> ModelStage | None:
        own = (m for m in self.models.values() if m.kind == "specialist")
        return next((m for m in own if (m.domain, m.effort) == (domain, effort)), None)

    def control(self, model: ModelStage) -> ModelStage | None:
        """The cheaper way to the same end, if the recipe trained one."""
        if model.kind == "distill":
            return self.first("average")
        if model.domain and model == self.specialist(model.domain, self.efforts(model.domain)[-1]):
            more = (m for m in self.models.values() if m.kind == "more-sft")
            return next((m for m in more if m.domain == model.domain), None)
        return None

    def greedy(self, model: ModelStage) -> list[tuple[str, Effort | None]]:
        """What a model answers greedily: its own concerns, and those of the stages it begins."""
        heirs = [m for m in self.scored if self.start(m) == model]
        return list(dict.fromkeys(c for m in (model, *heirs) for c in self.concerns(m).items()))

    def sampled(self, model: ModelStage) -> list[tuple[str, Effort | None]]:
        """What it answers at temperature 1."""
        if not self.settings.config.sampled or model.kind == "more-sft":
            return []
        if model.kind == "specialist" and model != self.final:
            return list(self.concerns(model).items())
        return [(d, effort) for d in self.settings.tasks for effort in self.efforts(d)]


def sampled_name(effort: Effort | None) -> str:
    return effort or "sampled"


def ks(samples: int) -> list[int]:
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def score_keys(plan: EvalPlan, text_domains: Iterable[str] = ()) -> dict[str, bool]:
    """Each with whether it is a share, which cannot exceed 1."""
    own = dict(_release_keys(plan))
    keys = own | dict(_stage_keys(plan))
    if plan.origin:
        compared = [REPEATS, *(f"success/{domain}/greedy" for domain in plan.settings.tasks)]
        if plan.origin.kind == "base":
            compared += [key for key in own if key.startswith(("benchmark", TEXT_LOSS))]
        for key in filter(own.__contains__, compared):
            keys |= {f"{plan.origin.name}/{key}": own[key], f"gain/{key}": own[key]}
    if plan.first("pretrain"):
        texts = sorted(set(text_domains))
        others = [BITS_PER_BYTE, *(f"{BITS_PER_BYTE}/{d}" for d in texts if texts != ["general"])]
        others += [f"pretrain/{key}" for key in ("xz", "less_xz", "dead_experts", "busiest_expert")]
        keys |= dict.fromkeys(others, False)
    if plan.first("quantize"):
        others = ["logit_change", "packed_loss", "loss", "kl"]
        others += ["kl_rounded", "kl_ratio"] if plan.first("base") else []
        keys |= {f"quantize/{key}": False for key in others}
    if plan.first("draft"):
        keys |= {DRAFT_SPEED: False, "draft/unchanged": True}
        keys |= {} if plan.first("base") else {"draft/untuned": False}
    return keys


def _release_keys(plan: EvalPlan) -> Iterator[tuple[str, bool]]:
    config = plan.settings.config
    for domain, task in ((name, Task(name, own)) for name, own in plan.settings.tasks.items()):
        names = ["greedy", *(map(sampled_name, plan.efforts(domain)) if config.sampled else ())]
        is_share = not task.config.rewards
        for name in names:
            yield f"success/{domain}/{name}", is_share
            yield f"tokens/{domain}/{name}", False
            if is_share and name != "greedy":
                yield f"tokens_per_success/{domain}/{name}", False
            if len(task.sources) > 1:
                yield from ((f"success/{domain}/{label}/{name}", True) for label in task.labels)
        for label, source in zip(task.labels, task.sources, strict=True):
            if env_class(source.name).needs_vision:
                yield from (
                    (f"vision/{domain}/{label}/{how}", True) for how in ("seen", "withheld")
                )
        if len(task.config.rewards) > 1:
            yield from (
                (f"reward/{domain}/{name}", False) for name in reward_names(task.config.rewards)
            )
        if config.pass_at_k:
            yield from ((f"pass@{k}/{domain}", is_share) for k in ks(config.pass_at_k.samples))
        yield REPEATS, True
    if config.needle:
        yield from ((f"needle/{lines}", True) for lines in config.needle.lines)
        yield "needle", True
    for name, benchmark in config.active_benchmarks.items():
        yield f"benchmark/{name}", benchmark.metric != BITS_PER_BYTE
        if benchmark.chance is not None:
            yield CENTRED_MEAN, True
    if plan.first("base"):
        yield TEXT_LOSS, False


def _stage_keys(plan: EvalPlan) -> Iterator[tuple[str, bool]]:
    for model in plan.scored:
        keys, start = [], plan.start(model)
        sampled = plan.sampled(model)
        for domain, effort in plan.concerns(model).items():
            greedy, own = f"success/{domain}/greedy", f"{domain}/{sampled_name(effort)}"
            keys += [greedy, *[f"gain/{greedy}"] * bool(start)]
            keys += [f"lead/{greedy}"] * bool(plan.control(model))
            teacher = plan.specialist(domain, effort)
            if model.kind in ("distill", "average") and teacher and plan.common_start(teacher):
                keys += [f"kept/{domain}", *["kept"] * bool(sampled)]
            if sampled:
                keys += [f"success/{own}", f"tokens/{own}", "parsed"]
            if sampled and model.kind == "specialist" and plan.common_start(model):
                if effort == plan.efforts(domain)[-1]:
                    keys.append(f"gain/success/{own}")
                elif model.budget:
                    keys += [f"in_budget/{own}", f"gain/in_budget/{own}"]
        yield from ((f"{model.name}/{key}", False) for key in keys)
