"""Checks a request and decides which stages it needs, before any work starts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

from k3.chat import load_renderer
from k3.config.evaluate import BenchmarkConfig
from k3.config.inputs import Mark, marked
from k3.config.load import load_recipe, suggest
from k3.config.model import ModelConfig
from k3.config.recipe import BaseConfig, Recipe
from k3.config.site import STAGE_KINDS, Site, covers
from k3.config.tasks import TasksConfig
from k3.envs.task import tasks_of
from k3.envs.trial import try_task
from k3.errors import UserError
from k3.eval.benchmarks import check_benchmarks
from k3.eval.gates import check_gates
from k3.pipeline.graph import (
    BASE,
    REWARD_MODEL,
    Chapter,
    SFTSettings,
    Stage,
    judging,
    latest,
    of_kind,
    stages,
)
from k3.pipeline.keys import IMPORT, KeyedStage
from k3.pipeline.models import CONFIG, find_model, find_source, sees, source_folder
from k3.pipeline.run import Journal, Plan
from k3.records.manifest import Manifest
from k3.records.store import Store, key_of

# What a recipe takes from the Hugging Face Hub, which `k3 plan` can leave unread.


def hub_sources(recipe: Recipe) -> list[str]:
    """Addresses of files, and the tasks of `lm-eval` that bring their own data."""
    tasks = [
        benchmark.task
        for benchmark in (recipe.evaluate.active_benchmarks.values() if recipe.evaluate else ())
        if benchmark.task and not (benchmark.files or benchmark.dataset or benchmark.folder)
    ]
    return list(dict.fromkeys([*(f for f in _files(recipe) if f.startswith("hf://")), *tasks]))


def generated_in_place_of(unread: Collection[str], tasks: TasksConfig) -> TasksConfig:
    """An environment whose file stays unread is checked on problems of its own."""
    domains = {}
    for domain, own in tasks.items():
        envs = (e.model_copy(update={"file": None}) if e.file in unread else e for e in own.envs)
        domains[domain] = own.model_copy(update={"envs": tuple(envs)})
    return TasksConfig(domains)


def readable(benchmark: BenchmarkConfig, unread: Collection[str]) -> bool:
    return not {benchmark.task, *_files(benchmark)} & set(unread)


def _files(section: object) -> list[str]:
    return [value for _, mark, value in marked(section) if mark is Mark.FILES]


LAST = "release"


def plan_lifecycle(
    recipe: Recipe,
    site: Site,
    until: str = LAST,
    reuse: Sequence[str] = (),
    unread: Collection[str] = (),
) -> Plan:
    """With anything left `unread`, the plan is only fit to be shown."""
    recipe, given = with_base_found(recipe, site, unread)
    graph = stages(recipe)
    check_entries(site, graph)
    _require("--until", [until], {*graph, LAST} if until == LAST else graph)
    names = list(graph) if until == LAST else _upstream(graph, [until])
    names = [name for name in names if name not in given]
    _require("--reuse", reuse, names)
    tasks = generated_in_place_of(unread, recipe.tasks)
    vision = _will_see(recipe, site, given)
    to_run = [graph[name] for name in names]
    check_tasks(recipe.model_copy(update={"tasks": tasks}), site, vision=vision, to_run=to_run)
    _check_evaluation(recipe, site, names, unread)
    precision = site.compute.precision
    wanted = {
        name: KeyedStage.of(graph[name], recipe, precision).identity(unread) for name in names
    }
    kept: dict[str, str] = {}
    for name in reversed(names):
        if name in reuse and name not in kept:
            line = {stage: wanted[stage].settings for stage in _upstream(graph, [name], given)}
            kept = _reusable(Store(site.store_url), name, line) | kept
    return Plan(recipe=recipe, site=site, wanted=wanted, kept=kept, given=given)


def _will_see(recipe: Recipe, site: Site, given: Mapping[str, str]) -> bool:
    """Whether the run's model takes images."""
    store, base = Store(site.store_url), recipe.base
    if BASE in given:
        return sees(store, store.get(given[BASE]))
    if base and base.path and Path(base.path, CONFIG).is_file():
        return sees(store, Path(base.path))
    shape = known_shape(recipe)
    return bool(shape and shape.vision)


RELEASED = "moonshotai/Kimi-K3"


def known_shape(recipe: Recipe) -> ModelConfig | None:
    """Without reading a file: that of a K3 which is pretrained here, or of the released one."""
    if recipe.base and recipe.base.name == RELEASED:
        shape = load_recipe("k3-2.8t", files_must_exist=False).shape
        return shape.model_copy(update={"mtp": False})
    return recipe.model


def with_base_found(
    recipe: Recipe, site: Site, unread: Collection[str] = ()
) -> tuple[Recipe, dict[str, str]]:
    """The recipe with its base pinned, and the base's address if the store holds it already."""
    base = recipe.base
    if base is None or base.source in unread or "://" in (base.path or ""):
        return recipe, {}
    from k3.checkpoint import hub  # Workflows compile without torch.

    store = Store(site.store_url)
    if base.name and hub.is_name(base.name) and not store.find(base.name):
        pinned = hub.pin(base.name + (f"@{base.revision}" if base.revision else ""))
        base = base.model_copy(update={"name": pinned.name, "revision": pinned.revision})
    elif isinstance(found := find_model(store, base.source), Manifest):
        return recipe, {BASE: found.address}
    else:
        base = base.model_copy(update={"name": None, "path": str(found)})
    return recipe.model_copy(update={"base": base}), {}


def plan_from_model(
    recipe: Recipe,
    site: Site,
    model: str,
    after: str,
    until: str,
    domain: str | None,
    teachers: Mapping[str, str],
) -> Plan:
    """From the end of the chapter `after` to that of `until`, or to one domain's specialists.

    `model` takes the place of the stage that ends `after`, and `teachers` those of specialists.
    """
    graph, store = stages(recipe), Store(site.store_url)
    check_entries(site, graph)
    _require("--teachers", teachers, of_kind(graph, "specialist"))
    stands_for = latest(graph, *_through(after))
    goals = [latest(graph, *_through(until))]
    goals += [name for name, stage in graph.items() if stage.spec.chapter == until == "ship"]
    if domain is not None:
        _require("--domain", [domain], dict.fromkeys(own.domain for own in recipe.specialists))
        goals = [own.name for own in recipe.specialists if own.domain == domain]
    models = {name: find_source(store, m) for name, m in {stands_for: model, **teachers}.items()}
    source = models[stands_for]
    start = source if isinstance(source, Manifest) else source_folder(source, weights=False)
    to_run = {name: graph[name] for name in _upstream(graph, goals, start=models)}
    check_tasks(recipe, site, vision=sees(store, start), to_run=to_run.values())
    if isinstance(start, Path):
        load_renderer(start)  # Before hours of copying weights that no stage could use.

    # The artifact's own ancestors come along, for evaluation to compare it with.
    earlier = _upstream(graph, [stands_for])
    ancestors = store.ancestry([start])[:-1] if isinstance(start, Manifest) else ()
    given = {m.stage: m.address for m in ancestors if m.stage in earlier and m.stage not in models}
    given |= {name: m.address for name, m in models.items() if isinstance(m, Manifest)}
    imports = {name: m for name, m in models.items() if isinstance(m, BaseConfig)}

    wanted = {name: KeyedStage.importing(source).identity() for name, source in imports.items()}
    for name, stage in to_run.items():
        wanted[name] = KeyedStage.of(stage, recipe, site.compute.precision).identity()
    if "evaluate" in wanted:
        present = given.keys() | wanted.keys()
        _check_evaluation(recipe, site, present)
        if judging(recipe) and REWARD_MODEL not in present:
            check_tasks(recipe.model_copy(update={"judge": None}), site, vision=sees(store, start))
    return Plan(recipe=recipe, site=site, wanted=wanted, given=given, imports=imports)


def plan_import(site: Site, source: str) -> Plan:
    store = Store(site.store_url)
    model = find_source(store, source)
    if isinstance(model, Manifest):
        raise UserError(f"{source} is in the store already, as {model.address}")
    source_folder(model, weights=False)
    wanted = {IMPORT: KeyedStage.importing(model).identity()}
    return Plan(recipe=None, site=site, wanted=wanted, imports={IMPORT: model})


def _through(last: str) -> tuple[Chapter, ...]:
    chapters = get_args(Chapter)
    return chapters[: chapters.index(last) + 1]


def cached(plan: Plan) -> dict[str, Manifest]:
    """The stages that the store holds. One whose parent is still to run has no key yet."""
    store = Store(plan.site.store_url)
    found = {name: store.get(address) for name, address in (plan.given | plan.kept).items()}
    for name, step in plan.steps().items():
        roles = {r: p for r, p in step.stage.parents.items() if p in found or p in plan.wanted}
        if name not in found and all(parent in found for parent in roles.values()):
            key = key_of(plan.wanted[name], {role: found[parent] for role, parent in roles.items()})
            if manifest := store.find_whole(f"{step.stage.name}/{key}"):
                found[name] = manifest
    return found


def check_tasks(recipe: Recipe, site: Site, *, vision: bool, to_run: Iterable[Stage] = ()) -> None:
    judge, sandbox = recipe.judge is not None, site.compute.sandbox
    imitated = {d for s in to_run if isinstance(s.settings, SFTSettings) for d in s.settings.tasks}
    for task in tasks_of(recipe.tasks):
        shown = task.domain in imitated
        try_task(task, vision=vision, judge=judge, sandbox=sandbox, demonstrations=shown)


def _check_evaluation(
    recipe: Recipe, site: Site, names: Collection[str], unread: Collection[str] = ()
) -> None:
    if recipe.evaluate and "evaluate" in names:
        texts = [source.domain for source in recipe.data.named_sources.values()]
        has_corpus = "data" in names and "pretrain-4" in names
        check_gates(stages(recipe)["evaluate"].settings, texts, text=has_corpus)
        benchmarks = recipe.evaluate.active_benchmarks.items()
        check_benchmarks({n: b for n, b in benchmarks if readable(b, unread)}, site.compute.sandbox)


def check_entries(site: Site, names: Collection[str]) -> None:
    """A site serves many recipes, so it may name a kind of stage that this one lacks."""
    for entry in site.stages:
        kind = next(kind for kind in STAGE_KINDS if covers(kind, entry))
        alike = [name for name in names if covers(kind, name)]
        if alike and not any(covers(entry, name) for name in alike):
            raise UserError(
                f"the site's `stages.{entry}` names no stage of the recipe; {suggest(entry, alike)}"
            )


def _require(option: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"{option} cannot be `{name}`; {suggest(name, known)}")


def _upstream(
    graph: Mapping[str, Stage], goals: Iterable[str], start: Collection[str] = ()
) -> list[str]:
    """The goals and what they need, parents first, back to the stages in `start`."""
    needed = set(goals)
    for name, stage in reversed(list(graph.items())):
        if name in needed and name not in start:
            roles = stage.parents.keys() - (stage.optional if start else set())
            needed |= {stage.parents[role] for role in roles}
    return [name for name in graph if name in needed and name not in start]


def _reusable(store: Store, name: str, line: Mapping[str, str]) -> dict[str, str]:
    """A stage and its ancestors from the latest run in which they had these settings."""
    for run in Journal(store.volume):
        if all(s in run.outcomes and s in run.wanted for s in line):
            addresses = {stage: run.outcomes[stage].address for stage in line}
            same = all(run.wanted[stage].settings == line[stage] for stage in line)
            if same and all(map(store.find_whole, addresses.values())):
                return addresses
    raise UserError(
        f"--reuse {name}: the store has no {name} artifact with this recipe's settings and data; "
        "--reuse overlooks only edits to the code"
    )
