"""Loads and runs tasks of `lm-eval`, on their own data or on a user's files."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from lm_eval.api.group import Group
from lm_eval.api.metrics import mean
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

# The manager cannot change a key of a task that it knows by name.
from lm_eval.tasks._factory import TaskFactory

from k3.config.evaluate import BenchmarkConfig
from k3.config.load import suggest
from k3.data.read.fields import FileRecord, plain_key, unpacked
from k3.data.read.records import CSV, read_records, record_files
from k3.envs import InfrastructureError
from k3.errors import UserError
from k3.eval.plan import BITS_PER_BYTE
from k3.eval.statistics import Sample

_NAME = re.compile(r"\w+")
_SPACED_NAME = re.compile(r"""\[\s*["']([\w -]+)["']\s*\]""")


def spellings(definitions: Iterable[str]) -> set[str]:
    """What a task's templates and code may call a column."""
    return {name for text in definitions for p in (_NAME, _SPACED_NAME) for name in p.findall(text)}


def data_set(files: Mapping[str, str], names: set[str]) -> datasets.DatasetDict:
    return datasets.DatasetDict({split: _split(source, names) for split, source in files.items()})


def _all_used(record: FileRecord) -> FileRecord:
    """The task gets every column, so none is to be warned of."""
    record.used.update(record.fields)
    return record


def _split(source: str, names: set[str]) -> datasets.Dataset:
    """k3's readers level the spelling of keys, so a column also gets each of the task's."""
    # A record that was set aside would change the benchmark, so none may be broken.
    records = read_records(source, _all_used, set(map(plain_key, names)), 0)
    table = any(file.suffix in CSV for file in record_files(source))
    columns = {}
    for key in dict.fromkeys(key for record in records for key in record.fields):
        cells = [record.fields.get(key) for record in records]
        try:
            columns[key] = pa.array(_typed(cells) if table else cells)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(f"{source}: {key}: its values are of no one type: {error}") from None
    aliases = {
        name: columns[plain_key(name)] for name in sorted(names) if plain_key(name) in columns
    }
    return datasets.Dataset(pa.table(columns | aliases))


def _typed(cells: list[Any]) -> list[Any]:
    """A table holds only text. A column of indices or of JSON is meant as such."""
    if all(isinstance(c, str) and re.fullmatch(r"0|[1-9]\d{0,8}", c.strip()) for c in cells):
        return [int(cell) for cell in cells]
    nested = [unpacked(cell) for cell in cells]
    return cells if any(isinstance(value, str) for value in nested) else nested


SHOTS_SEED = 1234
"""That of `lm-eval`'s own command, so that both choose the same examples."""

_UNSAFE = (
    "it would run a model's programs outside the sandbox; "
    "use `env: {name: functions, file: …}` in place of `task`"
)


@dataclass(frozen=True)
class Tasks:
    config: BenchmarkConfig
    tasks: dict[str, Any]
    metric: str
    filter: str

    @property
    def needs_likelihoods(self) -> bool:
        return any(task.OUTPUT_TYPE != "generate_until" for task in self.tasks.values())

    def run(self, model: Any, key: str, name: str) -> Sample:
        """The tasks of a group are pooled, so each counts by its size."""
        config = self.config
        with _reporting("cannot be run"):
            logged = evaluate(
                lm=model,
                task_dict={"tasks": self.tasks},
                limit=config.limit,
                bootstrap_iters=0,
                apply_chat_template=config.chat,
                fewshot_as_multiturn=config.chat,
            )["samples"]
            rows = [row for task in sorted(logged) for row in logged[task]]
            values = np.array([r[self.metric] for r in rows if r["filter"] == self.filter], float)
        measure = f"{name}: {self.metric}" + ("" if self.filter == "none" else f", {self.filter}")
        if self.metric == BITS_PER_BYTE:
            return Sample(key, measure, -values[:, 0] / math.log(2), values[:, 1])
        return Sample(key, measure, values)


def load_tasks(config: BenchmarkConfig) -> Tasks:
    index = _index(config.folder) if config.folder else _built_in()
    if (entry := index.get(str(config.task))) is None:
        known = index if config.folder else sorted(index, key=len)
        nearest = suggest(str(config.task), known) if index else f"{config.folder} defines none"
        raise UserError(f"there is no task `{config.task}`; {nearest[:300]}")
    # Before it is built: merely loading such a task runs programs.
    if (entry.cfg or {}).get("unsafe_code"):
        raise UserError(f"{config.task}: {_UNSAFE}")
    with _reporting(f"{config.task} cannot be loaded"):
        built = TaskFactory().build(entry, overrides=_overrides(config, entry), registry=index)
        listed = built.get_all_tasks() if isinstance(built, Group) else built
        tasks = {
            task.task_name: task for task in (listed if isinstance(listed, list) else [listed])
        }
        for task in tasks.values():
            _prepare(task, config)
    first = next(iter(tasks.values()))
    metric, _, chosen = (config.metric or next(iter(first.aggregation()))).partition(",")
    loaded = Tasks(config, tasks, metric, chosen.strip() or _filters(first)[0])
    for task in tasks.values():
        _check_metric(task, loaded)
    return loaded


def _index(folder: str | None) -> dict[str, Any]:
    if folder and not Path(folder).is_dir():
        raise UserError(f"folder: {folder} is no folder on this machine")
    return dict(TaskManager(include_path=folder, include_defaults=not folder).task_index)


@cache
def _built_in() -> dict[str, Any]:
    """Reading their thousands of definitions takes seconds."""
    return _index(None)


def _overrides(config: BenchmarkConfig, entry: Any) -> dict[str, Any]:
    overrides: dict[str, Any] = dict(config.options)
    if config.shots is not None:
        overrides["num_fewshot"] = config.shots
    if config.dataset:
        overrides["dataset_path"] = config.dataset
    if config.files:
        if entry.kind.name in ("GROUP", "TAG"):
            raise UserError(
                f"{config.task} is several tasks, so give `dataset` in place of `files`"
            )
        definition = (entry.cfg or {}) | overrides
        split = definition.get("test_split") or definition.get("validation_split")
        if split not in config.files:
            raise UserError(f"files: {config.task} is scored on the split `{split}`; give that")
        for key in ("training_split", "validation_split", "fewshot_split"):
            if definition.get(key) not in config.files:
                overrides[key] = None
        code = (path.read_text(errors="replace") for path in entry.yaml_path.parent.glob("*.py"))
        records = data_set(config.files, spellings([*map(str, definition.values()), *code]))
        overrides["custom_dataset"] = lambda **_: records
    return overrides


def _prepare(task: Any, config: BenchmarkConfig) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(f"{task.task_name}: {_UNSAFE}")
    task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
    task.set_fewshot_seed(seed=SHOTS_SEED)
    # One prompt is built now, since a missing column or too few examples show only then.
    task.fewshot_context(task.eval_docs[0], task.get_config("num_fewshot"))


def _filters(task: Any) -> list[str]:
    return [own.name for own in getattr(task, "_filters", ())] or ["none"]


def _check_metric(task: Any, loaded: Tasks) -> None:
    usable = [m for m, how in task.aggregation().items() if how is mean or m == BITS_PER_BYTE]
    if loaded.metric not in usable:
        advice = suggest(loaded.metric, usable) if usable else "it has no such metric"
        raise UserError(
            f"metric: `{loaded.metric}` is no mean over {task.task_name}'s problems; {advice}"
        )
    if loaded.filter not in _filters(task):
        advice = suggest(loaded.filter, _filters(task))
        raise UserError(f"metric: {task.task_name} has no filter `{loaded.filter}`; {advice}")
    if loaded.metric == BITS_PER_BYTE and loaded.config.chance is not None:
        raise UserError("chance: bits per byte have none")


@contextmanager
def _reporting(what: str) -> Iterator[None]:
    """A definition, its templates and its data set can each fail in any way, and may print."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (UserError, InfrastructureError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{what}: {type(error).__name__}: {str(error)[:500]}") from error
