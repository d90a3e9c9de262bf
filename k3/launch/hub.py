"""What a recipe takes from the Hugging Face Hub, which `k3 plan` can leave unread."""

from collections.abc import Collection

from k3.config.evaluate import BenchmarkConfig
from k3.config.inputs import Mark, marked
from k3.config.recipe import Recipe
from k3.config.tasks import DOMAINS, TasksConfig


def on_the_hub(recipe: Recipe) -> list[str]:
    """Addresses of files, and the tasks of `lm-eval` that bring their own data."""
    tasks = [
        benchmark.task
        for benchmark in recipe.evaluate.active_benchmarks.values()
        if benchmark.task and not (benchmark.files or benchmark.dataset or benchmark.folder)
    ]
    return list(dict.fromkeys([*(f for f in _files(recipe) if f.startswith("hf://")), *tasks]))


def generated_in_place_of(unread: Collection[str], tasks: TasksConfig) -> TasksConfig:
    """An environment whose file stays unread is checked on problems of its own."""
    domains = {}
    for domain in DOMAINS:
        own = tasks.of(domain)
        envs = (e.model_copy(update={"file": None}) if e.file in unread else e for e in own.envs)
        domains[domain] = own.model_copy(update={"envs": tuple(envs)})
    return TasksConfig(**domains)


def readable(benchmark: BenchmarkConfig, unread: Collection[str]) -> bool:
    return not {benchmark.task, *_files(benchmark)} & set(unread)


def _files(section: object) -> list[str]:
    return [value for _, mark, value in marked(section) if mark is Mark.FILES]
