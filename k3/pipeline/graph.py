"""The stages that a recipe asks for. `SPECS`, at the end, has one row for each kind of stage.

A kind has its settings, a function that declares its stages with their parents, and its workload.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from k3.config.data import CorpusConfig, TokenShards
from k3.config.evaluate import EvaluateSettings, ModelStage
from k3.config.experiment import Measures
from k3.config.inputs import Files
from k3.config.model import LoRAConfig, ModelConfig
from k3.config.recipe import (
    BaseConfig,
    ChatConfig,
    DraftConfig,
    QATConfig,
    QuantizeConfig,
    Recipe,
    ReleaseConfig,
)
from k3.config.rl import (
    BudgetsConfig,
    DistillConfig,
    DPOConfig,
    JudgeConfig,
    RewardModelConfig,
    RLSettings,
)
from k3.config.section import Section
from k3.config.site import ON_RANKS, Kind, covers
from k3.config.supervised import Phase, PretrainSettings, SFTConfig
from k3.config.tasks import EFFORTS, DomainConfig, Effort, TasksConfig
from k3.errors import UserError
from k3.pipeline.sizing.workload import Workload

BASE, REWARD_MODEL, AVERAGE = "base", "reward-model", "average"

Chapter = Literal["pretrain", "fine-tune", "teach", "ship"]
"""The parts of a model's life, as the workflows name them."""


@dataclass(frozen=True)
class Stage:
    """One node of a recipe's graph."""

    name: str
    kind: str
    parents: Mapping[str, str]
    """The parent stages' names, by role."""
    settings: Any
    """Its slice of the recipe, of the type that its spec names."""
    optional: frozenset[str] = frozenset()
    """Roles that a workflow which starts in the middle may leave out."""
    aside: bool = False
    """Whether its model is only taught from or compared with, and later stages pass it by."""

    @property
    def spec(self) -> "StageSpec":
        return SPECS[self.kind]

    @property
    def module(self) -> str:
        return self.spec.module


Graph = dict[str, Stage]


@dataclass(frozen=True)
class StageSpec:
    module: str
    """Of `k3.pipeline.stages`. Its `run(job, settings)` makes the artifact and returns metrics."""
    settings: type[Section]
    declare: Callable[[Recipe, Graph], Iterable[Stage]]
    """The stages of this kind that a recipe asks for, given those of the rows above."""
    chapter: Chapter
    container: Kind
    workload: Callable[[Any, Recipe], Workload] | None = None
    """What it asks of a model, for `k3 plan`; None if it runs none."""
    makes: Literal["model", "dataset", "other"] = "model"

    @property
    def on_ranks(self) -> bool:
        """Such a stage runs a model, on all of the site's ranks."""
        return self.container in ON_RANKS

    @property
    def trains(self) -> bool:
        return self.on_ranks and self.container != "sampling"

    @property
    def resumes(self) -> bool:
        """Whether it saves its work as it goes, and once more when it is asked to stop."""
        return self.trains or self.module in ("budgets", "evaluate")


def stages(recipe: Recipe) -> Graph:
    """Every stage, parents first."""
    graph: Graph = {}
    for spec in SPECS.values():
        graph |= {stage.name: stage for stage in spec.declare(recipe, graph)}
    return graph


def workloads(recipe: Recipe) -> dict[str, Workload]:
    """By stage. Those that run no model are left out."""
    return {
        name: _trained_by(stage.settings, stage.spec.workload(stage.settings, recipe))
        for name, stage in stages(recipe).items()
        if stage.spec.workload
    }


def _trained_by(settings: Any, load: Workload) -> Workload:
    """With the keys that the stages which train have in common."""
    if not load.trains:
        return load
    config = getattr(settings, "config", settings)
    return replace(
        load,
        adamw=config.optimizer.name == "adamw",
        lora=getattr(config, "lora", None),
        replays=bool(getattr(config, "replay", None)),
    )


def containers(entry: str) -> list[Kind]:
    """Those in which the stages can run that this key of a site's `stages` covers."""
    named = {"specialist": "rl", "qat": "quantize", "score-text": "score", "score-tasks": "score"}
    kinds = (spec.container for kind, spec in SPECS.items() if covers(named.get(kind, kind), entry))
    return list(dict.fromkeys(kinds))


def latest(graph: Graph, *chapters: Chapter) -> str:
    """The stage whose model the next one starts from; with `chapters`, at the end of those."""
    return next(
        name
        for name, stage in reversed(graph.items())
        if stage.spec.makes == "model"
        and not stage.aside
        and (not chapters or stage.spec.chapter in chapters)
    )


def of_kind(graph: Graph, kind: str) -> Graph:
    return {name: stage for name, stage in graph.items() if stage.kind == kind}


def judging(recipe: Recipe) -> dict[str, str]:
    """The parent that a stage needs in order to open the recipe's judge, if it needs any."""
    return {"judge": REWARD_MODEL} if recipe.judge and recipe.judge.reward_model else {}


def efforts(recipe: Recipe) -> tuple[Effort, ...]:
    """Those that the model is taught to be asked for. K3's own format always names one."""
    named = {specialist.effort for specialist in recipe.specialists}
    return tuple(effort for effort in EFFORTS if effort in named or not recipe.base)


def _trains(lora: LoRAConfig | None) -> Literal["all", "adapters"]:
    return "adapters" if lora else "all"


def _lengths(tasks: Mapping[str, DomainConfig]) -> list[int]:
    """An episode counts at its longest."""
    return [task.max_tokens for task in tasks.values()]


# Pretraining, or a published model in its place.


def _base(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.base:
        yield Stage(BASE, "base", {}, recipe.base)


def _data(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.pretrain:
        yield Stage("data", "data", {}, recipe.data.corpus)


class TokenizerSettings(Section):
    vocab_size: int
    chat: ChatConfig
    own: Files | None


def _tokenizer(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.model:
        size, own = recipe.model.vocab_size, recipe.data.tokenizer
        settings = TokenizerSettings(vocab_size=size, chat=recipe.chat, own=own)
        yield Stage("tokenizer", "tokenizer", {"data": "data"}, settings)


class PackSettings(Section):
    ready: tuple[TokenShards, ...] = ()


def _pack(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.pretrain:
        parents = {"data": "data", "tokenizer": "tokenizer"}
        yield Stage("pack", "pack", parents, PackSettings(ready=recipe.data.tokens))


class PhaseSettings(Section):
    shape: ModelConfig
    config: PretrainSettings
    phase: Phase
    total_steps: int
    """Of all phases, which share one cosine."""


def _pretrain(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if not (recipe.model and recipe.pretrain):
        return
    config = PretrainSettings(**recipe.pretrain.model_dump(exclude={"phases"}))
    total = sum(phase.steps for phase in recipe.pretrain.phases)
    for done, phase in enumerate(recipe.pretrain.phases):
        parents = {"pack": "pack"} | ({"model": f"pretrain-{done}"} if done else {})
        settings = PhaseSettings(shape=recipe.model, config=config, phase=phase, total_steps=total)
        yield Stage(f"pretrain-{done + 1}", "pretrain", parents, settings)


def _pretrain_load(s: PhaseSettings, recipe: Recipe) -> Workload:
    tokens, mtp = s.config.batch_tokens + s.phase.drill_tokens, s.shape.mtp and s.config.mtp_weight
    return Workload(s.phase.context, "all", s.phase.steps, tokens, mtp_passes=int(bool(mtp)))


# Fine-tuning on given data.


class SFTSettings(Section):
    config: SFTConfig
    tasks: TasksConfig = TasksConfig()
    """Only the domains that it takes demonstrations from."""
    efforts: tuple[Effort, ...] = EFFORTS
    held_back: tuple[Files, ...] = ()
    """Evaluation sets, against which the user's conversations are decontaminated."""
    qat: QATConfig | None = None


def sft_settings(recipe: Recipe, config: SFTConfig) -> SFTSettings:
    return SFTSettings(
        config=config,
        tasks=recipe.tasks.only(name for name in recipe.tasks if config.conversations.get(name)),
        efforts=efforts(recipe),
        held_back=recipe.data.evaluation_sets if config.files else (),
        qat=recipe.rounding,
    )


def more_sft(config: SFTConfig, domain: str, steps: int) -> SFTConfig:
    """SFT's own batch size and schedule, on one domain's demonstrations alone."""
    conversations = {domain: sum(config.conversations.values()) or SFT_BATCH}
    own = {"steps": steps, "conversations": conversations, "files": (), "validate_every": steps}
    return config.model_copy(update=own)


SFT_BATCH, CONVERSATION_TOKENS = 16, 1024
"""What is assumed where a recipe does not say, and only the user's files could."""


def _sft(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.sft:
        yield Stage("sft", "sft", {"model": latest(graph)}, sft_settings(recipe, recipe.sft))


def _sft_load(s: SFTSettings, recipe: Recipe) -> Workload:
    c = s.config
    batch = [(task.max_tokens, c.conversations[name]) for name, task in s.tasks.items()]
    batch += [(min(f.max_tokens, CONVERSATION_TOKENS), f.per_step or SFT_BATCH) for f in c.files]
    steps = c.steps or 1
    return Workload(
        max(length for length, _ in batch),
        _trains(c.lora),
        steps,
        sum(length * count for length, count in batch),
        qat=bool(s.qat),
        sampled=-(-steps // (c.validate_every or steps))
        * c.validation_problems
        * sum(_lengths(s.tasks)),
        sequences=c.validation_problems,
        copies=1,
    )


class DPOSettings(Section):
    config: DPOConfig
    qat: QATConfig | None = None


def _dpo(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.dpo:
        settings = DPOSettings(config=recipe.dpo, qat=recipe.rounding)
        yield Stage("dpo", "dpo", {"model": latest(graph)}, settings)


def _dpo_load(s: DPOSettings, recipe: Recipe) -> Workload:
    c, pair = s.config, 2 * min(s.config.max_tokens, CONVERSATION_TOKENS)
    return Workload(pair, _trains(c.lora), c.steps or 1, c.batch_pairs * pair, qat=bool(s.qat))


# Specialists, and the one student that they teach.


def _reward_model(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.judge and (config := recipe.judge.reward_model):
        yield Stage(REWARD_MODEL, REWARD_MODEL, {"model": latest(graph)}, config, aside=True)


def _reward_model_load(c: RewardModelConfig, recipe: Recipe) -> Workload:
    pair = 2 * c.max_tokens
    return Workload(pair, _trains(c.lora), c.steps or 1, c.batch_pairs * pair)


class BudgetsSettings(Section):
    config: BudgetsConfig
    tasks: TasksConfig
    effort: Effort | None = "max"
    """At which the model is sampled."""


def _budgets(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.budgets:
        trained = dict.fromkeys(specialist.domain for specialist in recipe.specialists)
        settings = BudgetsSettings(
            config=recipe.budgets,
            tasks=recipe.tasks.only(trained or recipe.tasks),
            effort="max" if "max" in efforts(recipe) else None,
        )
        yield Stage("budgets", "budgets", {"model": latest(graph)}, settings)


def _budgets_load(s: BudgetsSettings, recipe: Recipe) -> Workload:
    lengths, episodes = _lengths(s.tasks), s.config.problems * s.config.samples
    qat, sampled = bool(recipe.rounding), episodes * sum(lengths)
    return Workload(max(lengths), qat=qat, sampled=sampled, sequences=episodes, copies=1)


class SpecialistSettings(Section):
    domain: str
    effort: Effort | None
    task: DomainConfig
    budget: float | None
    steps: int
    config: RLSettings
    """With this specialist's own `problems` and learning rate."""
    qat: QATConfig | None = None
    judge: JudgeConfig | None = None


def _specialists(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if not (rl := recipe.rl):
        return
    shared = {key: getattr(rl, key) for key in RLSettings.model_fields}
    others = ({"budgets": "budgets"} if recipe.budgets else {}) | judging(recipe)
    specialists, start = recipe.specialists, latest(graph)
    previous: dict[str, str] = {}
    for own in specialists:
        optimizer = rl.optimizer.model_copy(update={"lr": own.lr})
        settings = SpecialistSettings(
            domain=own.domain,
            effort=own.effort,
            task=recipe.tasks[own.domain],
            budget=own.budget,
            steps=own.steps,
            config=RLSettings(**shared | {"problems": own.problems, "optimizer": optimizer}),
            qat=recipe.rounding,
            judge=recipe.judge,
        )
        parents = {"model": previous.get(own.domain, start)} | others
        yield Stage(own.name, "specialist", parents, settings, aside=len(specialists) > 1)
        if rl.start_from == "previous":
            previous[own.domain] = own.name


def _specialist_load(s: SpecialistSettings, recipe: Recipe) -> Workload:
    load = _on_policy(s, s.steps, s.task.max_tokens, s.config.problems * s.config.samples)
    return replace(load, judges=load.judges + len(judging(recipe)))


def _on_policy(
    s: "SpecialistSettings | DistillSettings", steps: int, length: int, episodes: int
) -> Workload:
    updates = s.config.policy.updates
    return Workload(
        length,
        _trains(s.config.lora),
        steps * updates,
        -(-episodes * length // updates),
        qat=bool(s.qat),
        sampled=steps * episodes * length,
        sequences=episodes,
        copies=1,
        judges=int(s.config.policy.kl > 0),
        separable=True,
        stale=s.config.rollouts.staleness != 0,
    )


class TeacherSettings(Section):
    stage: str
    """Also its role among the parents."""
    domain: str
    effort: Effort | None
    problems: int
    """In a step."""


class DistillSettings(Section):
    config: DistillConfig
    teachers: tuple[TeacherSettings, ...]
    tasks: TasksConfig
    qat: QATConfig | None = None


def _distill(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if not (config := recipe.distill):
        return
    domains = list(recipe.tasks)
    teachers = [
        TeacherSettings(stage=own.name, domain=own.domain, effort=own.effort, problems=problems)
        for own in recipe.specialists
        if (problems := config.problems_at(own.effort))
    ]
    parents = {"model": latest(graph, "pretrain", "fine-tune")}
    parents |= {teacher.stage: teacher.stage for teacher in teachers}
    settings = DistillSettings(
        config=config,
        # The order in which a step's problems are drawn.
        teachers=tuple(sorted(teachers, key=lambda t: (domains.index(t.domain), t.effort or ""))),
        tasks=recipe.tasks.only(dict.fromkeys(teacher.domain for teacher in teachers)),
        qat=recipe.rounding_in_distill,
    )
    yield Stage("distill", "distill", parents, settings)


def _distill_load(s: DistillSettings, recipe: Recipe) -> Workload:
    lengths, episodes = _lengths(s.tasks), sum(teacher.problems for teacher in s.teachers)
    load = _on_policy(s, s.config.steps, -(-sum(lengths) // len(lengths)), episodes)
    return replace(load, longest=max(lengths), teachers=len(s.teachers))


class AverageSettings(Section):
    """The parents say all."""


def average(graph: Graph, *, aside: bool) -> Stage:
    parents = {name: name for name in of_kind(graph, "specialist")}
    return Stage(AVERAGE, AVERAGE, parents, AverageSettings(), aside=aside)


def _average(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    """It makes one model of several where no student does, and is else a control."""
    asked = recipe.evaluate and recipe.evaluate.controls.average
    if asked and len(recipe.specialists) < 2:
        raise UserError("evaluate.controls.average needs two specialists or more")
    if len(recipe.specialists) > 1 and (asked or not recipe.distill):
        yield average(graph, aside=bool(recipe.distill))


def _more_sft(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    controls = recipe.evaluate.controls.more_sft if recipe.evaluate else {}
    for domain, steps in controls.items():
        if not recipe.sft or domain not in recipe.tasks:
            raise UserError(
                f"evaluate.controls.more_sft.{domain} needs sft, and a domain of that name in tasks"
            )
        parents = {"model": latest(graph, "pretrain", "fine-tune")}
        settings = sft_settings(recipe, more_sft(recipe.sft, domain, steps))
        yield Stage(f"more-sft-{domain}", "more-sft", parents, settings, aside=True)


# From the trained model to a release.


class QuantizeSettings(Section):
    config: QuantizeConfig = QuantizeConfig()
    tasks: TasksConfig
    efforts: tuple[Effort, ...] = EFFORTS
    qat: QATConfig | None = None


def _quantize(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.quantize:
        settings = QuantizeSettings(
            config=recipe.quantize,
            tasks=recipe.tasks,
            efforts=efforts(recipe),
            qat=recipe.rounding_in_distill,
        )
        kind = "qat" if recipe.rounds_afterwards else "quantize"
        yield Stage("quantize", kind, {"model": latest(graph)}, settings)


def _quantize_load(s: QuantizeSettings, recipe: Recipe) -> Workload:
    longest = max(_lengths(s.tasks), default=CONVERSATION_TOKENS)
    return Workload(longest, qat=True, copies=1, masters=True, packs=True)


def _qat_load(s: QuantizeSettings, recipe: Recipe) -> Workload:
    c, lengths = s.config, _lengths(s.tasks) or [CONVERSATION_TOKENS]
    mean, episodes = sum(lengths) // len(lengths), c.episodes + c.validation_episodes
    step, written = c.batch_episodes * mean, episodes * mean
    if c.replay:
        step += c.replay.per_step * c.replay.context
        written += 0 if c.replay.text else c.replay.passages * c.replay.context
    return Workload(
        max(lengths), "all", c.steps, step, qat=True, sampled=written, sequences=episodes, copies=1
    )


class DraftSettings(Section):
    config: DraftConfig
    tasks: TasksConfig
    efforts: tuple[Effort, ...] = EFFORTS
    packed: bool = True
    """Whether its parent is."""


def _draft(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if config := recipe.draft:
        packed = "quantize" in graph
        settings = DraftSettings(
            config=config, tasks=recipe.tasks, efforts=efforts(recipe), packed=packed
        )
        yield Stage("draft", "draft", {"model": latest(graph)}, settings)


def _draft_load(s: DraftSettings, recipe: Recipe) -> Workload:
    c, lengths = s.config, _lengths(s.tasks)
    mean = sum(lengths) // len(lengths)
    return Workload(
        max(lengths),
        "draft",
        c.steps,
        c.batch_episodes * mean,
        mtp_passes=c.unroll,
        sampled=c.episodes * mean,
        sequences=c.episodes,
        copies=1,
    )


def _evaluate(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if not recipe.evaluate:
        return
    first, released = latest(graph, "pretrain"), latest(graph)
    models = [
        _described(stage, graph)
        for name, stage in graph.items()
        if stage.spec.makes == "model"
        and stage.kind != REWARD_MODEL
        and (stage.spec.chapter != "pretrain" or name == first)
    ]
    parents = {model.name: model.name for model in models}
    parents |= ({"data": "data"} if recipe.pretrain else {}) | judging(recipe)
    settings = EvaluateSettings(
        config=recipe.evaluate,
        models=tuple(models),
        released=released,
        tasks=dict(recipe.tasks),
        efforts=efforts(recipe),
        judge=recipe.judge,
        budgets=recipe.budgets,
        unroll=recipe.draft.unroll if recipe.draft else 0,
        context=recipe.pretrain.phases[-1].context if recipe.pretrain else None,
    )
    yield Stage("evaluate", "evaluate", parents, settings, frozenset(parents.keys() - {released}))


def _described(stage: Stage, graph: Graph) -> ModelStage:
    start = None if stage.spec.chapter == "pretrain" else stage.parents.get("model")
    own: dict[str, Any] = {"kind": stage.kind, "start": start}
    if stage.kind == "specialist":
        own |= stage.settings.model_dump(include={"domain", "effort", "budget"})
    elif stage.kind == "more-sft":
        own["domain"] = next(iter(stage.settings.tasks))
    elif stage.kind == "qat":
        own["kind"] = "quantize"
    elif stage.kind == AVERAGE:
        own["start"] = latest(graph, "pretrain", "fine-tune")
    return ModelStage(name=stage.name, **own)


def _evaluate_load(s: EvaluateSettings, recipe: Recipe) -> Workload:
    """Three models at each effort: the first, the last, and the specialists in their domains."""
    lengths, problems = _lengths(s.tasks) or [CONVERSATION_TOKENS], s.config.problems
    passes = 3 * max(1, len(s.efforts)) + (s.budgets.samples if s.budgets else 0)
    qat, sampled = bool(recipe.rounding), problems * sum(lengths) * passes
    load = Workload(max(lengths), qat=qat, sampled=sampled, sequences=problems, copies=1)
    return replace(load, judges=len(judging(recipe)), masters=True, packs=bool(recipe.quantize))


class ReleaseSettings(Section):
    config: ReleaseConfig
    name: str


def _release(recipe: Recipe, graph: Graph) -> Iterator[Stage]:
    if recipe.release:
        parents = {"model": latest(graph)} | ({"evaluate": "evaluate"} if recipe.evaluate else {})
        settings = ReleaseSettings(config=recipe.release, name=recipe.name)
        yield Stage("release", "release", parents, settings)


# What an experiment measures of a trial's model. No recipe asks for these: see `trial.py`.


class TextScoreSettings(Section):
    measures: Measures
    rounded: bool
    context: int


class TaskScoreSettings(Section):
    measures: Measures
    rounded: bool
    tasks: TasksConfig
    effort: Effort | None
    efforts: tuple[Effort, ...]
    judge: JudgeConfig | None


def _never(recipe: Recipe, graph: Graph) -> Iterable[Stage]:
    return ()


# fmt: off
SPECS: dict[str, StageSpec] = {
    "base":       StageSpec("base", BaseConfig, _base, "pretrain", "data"),
    "data":       StageSpec("data", CorpusConfig, _data, "pretrain", "data", makes="dataset"),
    "tokenizer":  StageSpec("tokenizer", TokenizerSettings, _tokenizer, "pretrain", "data",
                            makes="other"),
    "pack":       StageSpec("pack", PackSettings, _pack, "pretrain", "data", makes="dataset"),
    "pretrain":   StageSpec("pretrain", PhaseSettings, _pretrain, "pretrain", "training",
                            _pretrain_load),
    "sft":        StageSpec("sft", SFTSettings, _sft, "fine-tune", "on_policy", _sft_load),
    "dpo":        StageSpec("dpo", DPOSettings, _dpo, "fine-tune", "training", _dpo_load),
    REWARD_MODEL: StageSpec("reward_model", RewardModelConfig, _reward_model, "teach", "training",
                            _reward_model_load),
    "budgets":    StageSpec("budgets", BudgetsSettings, _budgets, "teach", "sampling",
                            _budgets_load, makes="dataset"),
    "specialist": StageSpec("specialist", SpecialistSettings, _specialists, "teach", "on_policy",
                            _specialist_load),
    "distill":    StageSpec("distill", DistillSettings, _distill, "teach", "on_policy",
                            _distill_load),
    AVERAGE:      StageSpec("average", AverageSettings, _average, "teach", "data"),
    "more-sft":   StageSpec("sft", SFTSettings, _more_sft, "teach", "on_policy", _sft_load),
    "quantize":   StageSpec("quantize", QuantizeSettings, _quantize, "ship", "sampling",
                            _quantize_load),
    # The other kind that `_quantize` declares.
    "qat":        StageSpec("qat", QuantizeSettings, _never, "ship", "on_policy", _qat_load),
    "draft":      StageSpec("draft", DraftSettings, _draft, "ship", "on_policy", _draft_load),
    "evaluate":   StageSpec("evaluate", EvaluateSettings, _evaluate, "ship", "sampling",
                            _evaluate_load, makes="other"),
    "release":    StageSpec("release", ReleaseSettings, _release, "ship", "data", makes="other"),
    "score-text": StageSpec("score_text", TextScoreSettings, _never, "ship", "sampling",
                            makes="other"),
    "score-tasks": StageSpec("score_tasks", TaskScoreSettings, _never, "ship", "sampling",
                             makes="other"),
}
# fmt: on
