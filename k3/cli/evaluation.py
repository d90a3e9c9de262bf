"""What `k3 eval` does. All that can be refused is refused before a model is loaded."""

import json
import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from k3 import envs
from k3.cli.options import recipe_judge
from k3.config import load_recipe, load_site
from k3.config.client import LanguageModelConfig
from k3.config.evaluate import PARTS, EvaluateSettings
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.config.tasks import EFFORTS, Effort
from k3.data.corpus import CorpusEntry, split_entries
from k3.data.read.documents import source_documents
from k3.data.read.records import whole
from k3.errors import UserError
from k3.eval.benchmarks import check_benchmarks
from k3.eval.gates import check_gates, verdicts
from k3.eval.plan import EvalPlan
from k3.eval.statistics import compare
from k3.pipeline.graph import stages
from k3.pipeline.models import find_model, model_folder, sees
from k3.pipeline.report.terminal import console, print_results
from k3.pipeline.run import Journal
from k3.records.manifest import Manifest
from k3.records.results import Results
from k3.records.store import Store

if TYPE_CHECKING:
    from k3.eval.model import Profile

Model = Manifest | Path | LanguageModelConfig
PLAYED = frozenset({"environments", "pass@k", "vision"})


def evaluate(args: Namespace) -> bool:
    """Whether MODEL passes the recipe's gates."""
    site = load_site(args.site)
    store, efforts = Store(site.store_url), _efforts(args.efforts)
    models = _models(store, args)
    recipe, parts = _recipe(store, models, args), set(args.only or PARTS)
    if any(isinstance(model, LanguageModelConfig) for model in models):
        recipe = _for_endpoints(recipe)
    documents = _documents(store, models, recipe, args) if "text" in parts else []
    _check(store, site, models, recipe, parts)

    profiles = [_measure(store, site, m, recipe, parts, documents, efforts) for m in models]
    own, against = profiles[0].samples, profiles[1].samples if args.against else []
    if not own:
        raise UserError(f"--only: the recipe has nothing to measure for {', '.join(sorted(parts))}")
    findings = compare(own, against)
    keys, gates = {sample.key for sample in own}, recipe.evaluate.gates
    if unmeasured := [gate.score for gate in gates if gate.score not in keys]:
        _note(f"not measured here, so their gates are left out: {', '.join(unmeasured)}")
    results = Results(
        findings=tuple(findings),
        needle=tuple(cell for length in profiles[0].haystacks for cell in length.cells("model")),
        verdicts=verdicts(
            (gate for gate in gates if gate.score in keys),
            (finding for finding in findings if finding.stage == "model"),
        ),
    )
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


def _recipe(store: Store, models: Sequence[Model], args: Namespace) -> Recipe:
    name = args.recipe
    for model in (model for model in models if isinstance(model, Manifest)):
        runs = (run for run in Journal(store.volume) if run.recipe)
        made = (r for r in runs if any(o.address == model.address for o in r.outcomes.values()))
        name = name or next((json.dumps(run.recipe) for run in made), None)
    if not name:
        raise UserError(f"no run says which tasks {args.model} is for; give --recipe")
    # Evaluation reads none of what the model was trained on, so that need not exist any more.
    return load_recipe(name, args.sets, files_must_exist=False)


def _for_endpoints(recipe: Recipe) -> Recipe:
    """An endpoint can only be asked, and its rival must meet the needle in the same way."""
    needle = recipe.evaluate.needle
    asked = {"needle": needle and needle.model_copy(update={"method": "chat"})}
    return recipe.model_copy(update={"evaluate": recipe.evaluate.model_copy(update=asked)})


def _documents(
    store: Store, models: Sequence[Model], recipe: Recipe, args: Namespace
) -> list[CorpusEntry]:
    config, cause = recipe.evaluate, "the model's lineage has no corpus; give --text"
    if isinstance(models[0], LanguageModelConfig):
        cause = "a chat endpoint gives no likelihoods"
    elif args.text:
        texts = (d.extracted().text for d in whole(source_documents(args.text), args.text))
        if documents := [*map(CorpusEntry, islice(filter(str.strip, texts), config.documents))]:
            return documents
        raise UserError(f"{args.text}: holds no text")
    else:
        for made in store.ancestry([model for model in models if isinstance(model, Manifest)]):
            if made.stage == "data":
                entries = split_entries(store.fetch(made), config.split)
                return list(islice(entries, config.documents))
    if args.only or args.text:
        raise UserError(f"bits per byte cannot be measured: {cause}")
    _note(f"bits per byte are left out: {cause}")
    return []


def _settings(recipe: Recipe) -> EvaluateSettings:
    return stages(recipe)["evaluate"].settings


def _check(
    store: Store, site: Site, models: Sequence[Model], recipe: Recipe, parts: set[str]
) -> None:
    own = [model for model in models if not isinstance(model, LanguageModelConfig)]
    sandbox, vision = site.compute.sandbox, all(sees(store, model) for model in own)
    if parts & PLAYED:
        envs.check(recipe.tasks, vision=vision, judge=recipe.judge is not None, sandbox=sandbox)
    check_gates(_settings(recipe), [source.domain for source in recipe.data.named_sources.values()])
    if "benchmarks" in parts:
        benchmarks = recipe.evaluate.active_benchmarks
        check_benchmarks(benchmarks, sandbox, endpoint=len(own) < len(models))


def _measure(
    store: Store,
    site: Site,
    model: Model,
    recipe: Recipe,
    parts: Collection[str],
    documents: Sequence[CorpusEntry],
    efforts: dict[Effort, str],
) -> "Profile":
    from k3.eval.environments import eval_sets
    from k3.eval.evaluator import LoadedModel
    from k3.eval.model import profile
    from k3.eval.remote import Remote
    from k3.eval.text import Readings

    judge = recipe_judge(recipe, site) if (PLAYED | {"benchmarks"}) & set(parts) else None
    plan, config = EvalPlan.of(_settings(recipe)), recipe.evaluate
    problems = eval_sets(recipe.tasks if PLAYED & set(parts) else {}, config.split, config.problems)
    if isinstance(model, LanguageModelConfig):
        remote = Remote(model, efforts, site.compute.sandbox, judge)
        return profile(remote, plan, problems, parts)
    examinee = LoadedModel.load(model_folder(store, model), site.compute, judge)
    found = profile(examinee, plan, problems, parts)
    if documents:
        context = recipe.pretrain.phases[-1].context
        found.samples[:0] = Readings.of(examinee, documents, context).samples()
    return found


def _note(text: str) -> None:
    print(f"k3: {text}", file=sys.stderr)
