"""What `k3 eval` does. All that can be refused is refused before a model is loaded."""

import json
import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from pydantic import ValidationError
from rich.console import Console

from k3 import envs
from k3.cli.options import recipe_judge
from k3.config import load_recipe, load_site
from k3.config.client import LanguageModelConfig
from k3.config.evaluate import (
    BASE_DEFAULTS,
    PARTS,
    BenchmarkConfig,
    EvaluateConfig,
    EvaluateSettings,
)
from k3.config.modules import use_folder
from k3.config.recipe import Recipe
from k3.config.sandbox import SandboxConfig
from k3.config.site import Site, home
from k3.config.tasks import EFFORTS, DomainConfig, Effort
from k3.data.corpus import CorpusEntry, split_entries
from k3.data.read.documents import source_documents
from k3.data.read.records import whole
from k3.envs.task import env_class, every_problem, tasks_of
from k3.envs.trial import check_entry
from k3.errors import UserError
from k3.eval.benchmarks import check_benchmarks
from k3.eval.files import Graded, environment_for, file_samples, flipped, grade, read_replies
from k3.eval.gates import check_gates, verdicts
from k3.eval.plan import EvalPlan
from k3.eval.statistics import compare
from k3.pipeline.graph import stages
from k3.pipeline.models import find_model, model_folder, sees
from k3.pipeline.report.terminal import console, harmless, print_results, table
from k3.pipeline.run import Journal
from k3.records.manifest import Manifest
from k3.records.results import Results
from k3.records.store import Store

if TYPE_CHECKING:
    from k3.eval.evaluator import LoadedModel
    from k3.eval.model import Profile
    from k3.eval.remote import Remote
    from k3.rl.judges import Judge

Model = Manifest | Path | LanguageModelConfig
PLAYED = frozenset({"environments", "pass@k", "vision"})
WINDOW = 1024
"""Tokens that are read together for bits per byte, where no pretraining says how many."""
SHOWN = 10
"""Rows of each kind that the terminal lists. The file of replies has them all."""


def evaluate(args: Namespace) -> bool:
    """Whether MODEL passes the recipe's gates."""
    site, efforts = load_site(args.site), _efforts(args.efforts)
    alone = site.compute.alone
    site = site.model_copy(update={"compute": alone})
    file_only = ("env", "reward", "limit", "max_tokens", "effort", "out")
    for name in ("only", "text", "recipe", "sets") if args.file is not None else file_only:
        if getattr(args, name) not in (None, []):
            flag = "--" + name.replace("_", "-").replace("sets", "set")
            raise UserError(f"{flag} {'needs' if args.file is None else 'does not go with'} --file")
    store = Store(site.store_url)
    # A reward function or a library may print, and the results must stay one JSON document.
    with redirect_stdout(sys.stderr):
        models = _models(store, args)
        if args.file is None:
            results = _evaluate_recipe(store, site, models, efforts, args)
        else:
            task = _file_task(args, site.compute.sandbox)
            graded, written = _grade_file(store, site, models, efforts, task, args)
    if args.file is not None:
        _print_file(graded, task, written, args)
        return True
    if args.json:
        print(results.dumps().decode())
    else:
        print_results(console(), results)
    return results.passed


def _efforts(names: str) -> dict[Effort, str]:
    if not names.strip():
        return {}
    listed = [name.strip() for name in names.split(",")]
    if len(listed) != len(EFFORTS) or not all(listed):
        raise UserError(f"--efforts takes three names, such as low,medium,high; not {names!r}")
    return dict(zip(EFFORTS, listed, strict=True))


def _models(store: Store, args: Namespace) -> list[Model]:
    def named(name: str, url: str | None, key: str | None, prefix: str) -> Model:
        if "://" in name and name.startswith("http"):
            raise UserError(f"give the model's name, and {name} as --{prefix}url")
        if url is None:
            if key:
                raise UserError(f"--{prefix}api-key-env needs --{prefix}url")
            if name.endswith(".jsonl") and not Path(name).is_dir():
                if args.file is None:
                    raise UserError(f"the replies in {name} need the --file that they answer")
                if not Path(name).is_file():
                    raise UserError(f"{name}: there is no such file of replies")
                return Path(name)
            return find_model(store, name)
        try:
            return LanguageModelConfig(
                model=name, url=url, api_key_env=key, concurrency=args.concurrency
            )
        except ValidationError as error:
            wrong = {
                "url": f"--{prefix}url must start with http:// or https://, not {url!r}",
                "concurrency": f"--concurrency must be 1 or more, not {args.concurrency}",
            }
            field = str(error.errors()[0]["loc"][0])
            raise UserError(wrong.get(field, f"the endpoint's {field} is empty")) from None

    if args.against is None and (args.against_url or args.against_api_key_env):
        raise UserError("--against-url and --against-api-key-env need --against")
    models = [named(args.model, args.url, args.api_key_env, "")]
    if args.against is not None:
        models.append(named(args.against, args.against_url, args.against_api_key_env, "against-"))
    return models


def _open(
    store: Store, site: Site, model: Model, efforts: dict[Effort, str], judge: "Judge | None" = None
) -> "LoadedModel | Remote":
    from k3.eval.evaluator import LoadedModel
    from k3.eval.remote import Remote

    if isinstance(model, LanguageModelConfig):
        return Remote(model, efforts, site.compute.sandbox, judge)
    return LoadedModel.load(model_folder(store, model), site.compute, judge)


def _all_see(store: Store, models: Sequence[Model]) -> bool:
    loaded = (m for m in models if not (isinstance(m, LanguageModelConfig) or _is_replies(m)))
    return all(sees(store, model) for model in loaded)


def _is_replies(model: Model) -> bool:
    return isinstance(model, Path) and model.is_file()


def _note(text: str) -> None:
    print(f"k3: {harmless(text)}", file=sys.stderr)


def _grade_file(
    store: Store,
    site: Site,
    models: Sequence[Model],
    efforts: dict[Effort, str],
    task: envs.Task,
    args: Namespace,
) -> tuple[list[list[Graded]], str]:
    """Each model's replies, and the file that they were written to."""
    (source,) = task.sources
    check_entry(source, "--file", site.compute.sandbox)
    if env_class(source.name).needs_judge:
        raise UserError(
            f"only a judge can score {source.name}; list the file in a recipe's benchmarks"
        )
    if env_class(source.name).needs_vision and not _all_see(store, models):
        raise UserError(f"{source.name} shows images, which this model cannot see")
    problems = every_problem(source, args.limit, site.compute.sandbox)
    graded = [read_replies(Path(str(m)), task, problems) if _is_replies(m) else [] for m in models]
    with _new_file(args) as replies:
        _note(f"{len(problems):,} problems, scored by {_scorer(task)}; writing {replies.name}")

        def write(rows: Sequence[Graded]) -> None:
            replies.writelines(json.dumps(asdict(row)) + "\n" for row in rows)
            replies.flush()

        for name, model, own in zip((args.model, args.against), models, graded, strict=False):
            if _is_replies(model):
                write(own)
                continue
            subject = _open(store, site, model, efforts)
            with subject.playing() as player:
                for batch in grade(name, player, task, problems, args.effort or subject.effort):
                    own += batch
                    write(batch)
                    if len(own) < len(problems):
                        so_far = file_samples(own, task)[0].finding("").cells()[2]
                        _note(f"{name}: {len(own):,} of {len(problems):,}, {so_far} so far")
            # The next model needs the memory.
            del subject, player
    return graded, replies.name


def _print_file(
    graded: Sequence[Sequence[Graded]], task: envs.Task, written: str, args: Namespace
) -> None:
    samples = [file_samples(own, task) for own in graded]
    results = Results(tuple(compare(samples[0], samples[1] if args.against else [])))
    flips = flipped(*graded) if args.against else []
    if args.json:
        listed = [{"problem": a.problem, "model": a.reward, "against": b.reward} for a, b in flips]
        rows = [row for own in graded for row in own]
        print(results.dumps(file=written, replies=rows, flipped=listed).decode())
        return
    out = console()
    if args.against:
        _print_flips(out, flips, args)
    else:
        _print_replies(out, graded[0])
    print_results(out, results)
    out.print(f"Each reply and its verdict: {harmless(written)}", soft_wrap=True)


def _file_task(args: Namespace, sandbox: SandboxConfig) -> envs.Task:
    for flag, value in (("--limit", args.limit), ("--max-tokens", args.max_tokens)):
        if value is not None and value < 1:
            raise UserError(f"{flag} must be 1 or more, not {value}")
    if args.env and args.reward:
        raise UserError("give either --env or --reward")
    if args.reward:
        source = {"prompts": args.file, "rewards": args.reward}
    else:
        try:
            source = {"envs": [{"name": args.env or environment_for(args.file), "file": args.file}]}
        except UserError as error:
            hint = "\nprompts without answers are scored with --reward" * Path(args.file).is_file()
            raise UserError(f"{error}{hint}") from None
    use_folder(Path.cwd(), (name for name in args.reward or [args.env or ""] if ":" in name))
    room = args.max_tokens or BenchmarkConfig.model_fields["max_tokens"].default
    try:
        config = DomainConfig.model_validate(source | {"max_tokens": room})
    except ValidationError as error:
        raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    return envs.Task("file", config, sandbox)


def _scorer(task: envs.Task) -> str:
    return ", ".join(task.config.rewards) or f"the environment {task.sources[0].name}"


def _new_file(args: Namespace) -> TextIO:
    path = args.out or home() / "replies" / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(path).resolve().open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def _brief(text: str) -> str:
    return harmless(text if len(text := " ".join(text.split())) <= 60 else f"{text[:59]}…")


def _said(row: Graded) -> str:
    return _brief(row.reply or " ".join(f"{c['name']}({c['arguments']})" for c in row.tool_calls))


def _mark(row: Graded) -> str:
    return f"{row.reward:.3g}" if row.verdict in ("scored", "partial") else row.verdict


def _print_replies(out: Console, graded: Sequence[Graded]) -> None:
    rows = table("problem", "verdict", "prompt", "reply", right=("problem",))
    for row in graded[:SHOWN]:
        rows.add_row(str(row.problem), _mark(row), _brief(row.prompt), _said(row))
    out.print(rows)


def _print_flips(out: Console, flips: Sequence[tuple[Graded, Graded]], args: Namespace) -> None:
    won = [(a, b) for a, b in flips if (a.reward or 0) > (b.reward or 0)]
    for word, own in (("better", won), ("worse", flips[len(won) :][::-1])):
        numbers = ", ".join(map(str, sorted(a.problem for a, _ in own)))
        title = f"{args.model} does {word} than {args.against} on {len(own)}"
        out.print(harmless(f"{title}: {numbers}" if own else title))
        rows = table("problem", "prompt", "model", "its reply", "against", "its reply")
        for a, b in own[:SHOWN]:
            rows.add_row(str(a.problem), _brief(a.prompt), _mark(a), _said(a), _mark(b), _said(b))
        if own:
            out.print(rows)


def _evaluate_recipe(
    store: Store, site: Site, models: Sequence[Model], efforts: dict[Effort, str], args: Namespace
) -> Results:
    recipe, parts = _recipe(store, models, args), set(args.only or PARTS)
    settings = _settings(recipe, asked=any(isinstance(m, LanguageModelConfig) for m in models))
    documents = _documents(store, models, recipe, settings.config, args) if "text" in parts else []
    _check(store, site, models, recipe, settings, parts)

    judge = recipe_judge(recipe, site) if (PLAYED | {"benchmarks"}) & parts else None
    profiles = [
        _measure(_open(store, site, model, efforts, judge), settings, parts, documents)
        for model in models
    ]
    own, against = profiles[0].samples, profiles[1].samples if args.against else []
    if not own:
        raise UserError(f"--only: the recipe has nothing to measure for {', '.join(sorted(parts))}")
    findings = compare(own, against)
    keys, gates = {sample.key for sample in own}, settings.config.gates
    if unmeasured := [gate.score for gate in gates if gate.score not in keys]:
        _note(f"not measured here, so their gates are left out: {', '.join(unmeasured)}")
    return Results(
        findings=tuple(findings),
        needle=tuple(cell for length in profiles[0].haystacks for cell in length.cells("model")),
        verdicts=verdicts(
            (gate for gate in gates if gate.score in keys),
            (finding for finding in findings if finding.stage == "model"),
        ),
    )


def _recipe(store: Store, models: Sequence[Model], args: Namespace) -> Recipe:
    name = args.recipe
    for model in (model for model in models if isinstance(model, Manifest)):
        runs = (run for run in Journal(store.volume) if run.recipe)
        made = (r for r in runs if any(o.address == model.address for o in r.outcomes.values()))
        name = name or next((json.dumps(run.recipe) for run in made), None)
    if not name:
        raise UserError(f"no run says which tasks {args.model} is for; give --recipe or --file")
    # Evaluation reads none of what the model was trained on, so that need not exist any more.
    return load_recipe(name, args.sets, files_must_exist=False)


def _settings(recipe: Recipe, *, asked: bool) -> EvaluateSettings:
    """An endpoint can only be `asked` for the needle, and so then is the other model."""
    config = recipe.evaluate or EvaluateConfig(**(BASE_DEFAULTS if recipe.base else {}))
    if asked and config.needle:
        needle = config.needle.model_copy(update={"method": "chat"})
        config = config.model_copy(update={"needle": needle})
    stage = stages(recipe.model_copy(update={"evaluate": config}))["evaluate"]
    settings: EvaluateSettings = stage.settings
    return settings


def _documents(
    store: Store, models: Sequence[Model], recipe: Recipe, config: EvaluateConfig, args: Namespace
) -> list[CorpusEntry]:
    cause = "the model's lineage has no corpus; give --text"
    if isinstance(models[0], LanguageModelConfig):
        cause = "a chat endpoint gives no likelihoods"
    elif args.text:
        texts = (d.extracted().text for d in whole(source_documents(args.text), args.text))
        if documents := [*map(CorpusEntry, islice(filter(str.strip, texts), config.documents))]:
            return documents
        raise UserError(f"{args.text}: holds no text")
    elif recipe.base:
        from k3.eval.text import ordinary_text

        return [*map(CorpusEntry, ordinary_text(config))]
    else:
        for made in store.ancestry([model for model in models if isinstance(model, Manifest)]):
            if made.stage == "data":
                entries = split_entries(store.fetch(made), config.split)
                return list(islice(entries, config.documents))
    if args.only or args.text:
        raise UserError(f"bits per byte cannot be measured: {cause}")
    _note(f"bits per byte are left out: {cause}")
    return []


def _check(
    store: Store,
    site: Site,
    models: Sequence[Model],
    recipe: Recipe,
    settings: EvaluateSettings,
    parts: set[str],
) -> None:
    sandbox, vision = site.compute.sandbox, _all_see(store, models)
    if parts & PLAYED:
        envs.check(recipe.tasks, vision=vision, judge=recipe.judge is not None, sandbox=sandbox)
    check_gates(settings, [source.domain for source in recipe.data.named_sources.values()])
    if "benchmarks" in parts:
        endpoint = any(isinstance(model, LanguageModelConfig) for model in models)
        check_benchmarks(settings.config.active_benchmarks, sandbox, endpoint=endpoint)


def _measure(
    subject: "LoadedModel | Remote",
    settings: EvaluateSettings,
    parts: Collection[str],
    documents: Sequence[CorpusEntry],
) -> "Profile":
    from k3.eval.environments import eval_sets
    from k3.eval.evaluator import LoadedModel
    from k3.eval.model import profile
    from k3.eval.text import Readings

    config, tasks = settings.config, settings.tasks if PLAYED & set(parts) else {}
    problems = eval_sets(tasks_of(tasks, subject.sandbox), config.split, config.problems)
    found = profile(subject, EvalPlan.of(settings), problems, parts)
    if documents and isinstance(subject, LoadedModel):
        context = settings.context or min(WINDOW, subject.model.context or WINDOW)
        found.samples[:0] = Readings.of(subject, documents, context).samples()
    return found
