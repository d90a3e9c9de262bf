"""Rejection sampling: write a model's verified episodes as SFT data."""

import json
import math
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from k3.artifacts.store import Store
from k3.cli.judging import recipe_judge
from k3.cli.options import add_json, add_model, add_sets, print_json
from k3.config import load_recipe, load_site
from k3.config.recipe import Recipe
from k3.config.site import Site
from k3.config.tasks import DOMAINS, EFFORTS
from k3.errors import UserError
from k3.launch.models import find_model, model_folder
from k3.launch.report import console, table
from k3.seeds import derive
from k3.stages.progress import Progress

COLUMNS = ("problems", "solved", "episodes", "accepted", "masked", "kept")
EPISODES_AT_ONCE = 1024


def configure(parser: ArgumentParser) -> None:
    count = _number(int, 1, math.inf)
    add_model(parser)
    parser.add_argument("out", metavar="FILE", type=Path, help="a new JSONL file")
    parser.add_argument("--recipe", required=True, help="names the environments and the judge")
    add_sets(parser)
    parser.add_argument("--domain", choices=DOMAINS, action="append", help="default: all")
    parser.add_argument("--effort", choices=EFFORTS, default="max")
    parser.add_argument("--problems", type=count, default=256, help="of each domain (256)")
    parser.add_argument("--samples", type=count, default=8, help="episodes a problem (8)")
    parser.add_argument("--keep", type=count, default=1, help="most that are kept of them (1)")
    parser.add_argument(
        "--min-reward", type=_number(float, 0, 1), default=1.0, help="least that is accepted (1)"
    )
    parser.add_argument("--temperature", type=_number(float, 0, 100), default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    add_json(parser)


def execute(args: Namespace) -> None:
    site, recipe = load_site(args.site), load_recipe(args.recipe, args.sets)
    store, out = Store(site.store_url), args.out.expanduser()
    model = find_model(store, args.model)
    if out.exists():
        raise UserError(f"{out} exists already; name a new file")
    # What an interrupted command has sampled stays under this name, and is never taken for whole.
    unfinished = out.with_name(f"{out.name}.{os.getpid()}.unfinished")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = unfinished.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{out}: cannot be written: {error.strerror}") from None
    try:
        with file:
            counts = _sample(args, recipe, site, model_folder(store, model), file)
    finally:
        if empty := not unfinished.stat().st_size:
            unfinished.unlink()
    if empty:
        total = sum(counts.values(), Counter[str]())
        raise UserError(
            f"none of {total['episodes']} episodes ({total['masked']} of them masked) reached a "
            f"reward of {args.min_reward:g}; raise --samples or lower --min-reward"
        )
    unfinished.rename(out)
    summary = [{"domain": d} | {c: own[c] for c in COLUMNS} for d, own in counts.items()]
    if args.json:
        print_json({"file": str(out), "domains": summary})
        return
    rows = table("domain", *COLUMNS)
    for row in summary:
        rows.add_row(*map(str, row.values()))
    console().print(rows)


def _sample(
    args: Namespace, recipe: Recipe, site: Site, folder: Path, file: TextIO
) -> dict[str, Counter[str]]:
    from k3 import checkpoint
    from k3.chat import ChatFormat
    from k3.envs import Task, check
    from k3.infer import open_engine
    from k3.model.device import prepare
    from k3.rl.rejection import Selection, harvest, records
    from k3.rl.rollout import Player

    compute, judge = site.compute, recipe_judge(recipe, site)
    model = checkpoint.load_frozen(folder, prepare(compute))
    sees = model.config.vision is not None
    check(recipe.tasks, vision=sees, judge=judge is not None, sandbox=compute.sandbox)
    player = Player(open_engine(model, compute), ChatFormat.load(folder), compute.sandbox, judge)
    selection = Selection(args.samples, args.keep, args.min_reward, args.temperature)
    counts: dict[str, Counter[str]] = {}
    for domain in dict.fromkeys(args.domain or DOMAINS):
        task, size = Task(domain, recipe.tasks.of(domain)), max(1, EPISODES_AT_ONCE // args.samples)
        problems = task.distinct("train", args.problems, args.seed)
        own = counts[domain] = Counter(
            problems=len(problems), episodes=len(problems) * args.samples
        )
        with Progress(domain) as progress:
            for first in range(0, len(problems), size):
                some, seed = problems[first : first + size], derive(args.seed, domain, first)
                for crop in harvest(player, task, some, args.effort, selection, seed):
                    file.writelines(json.dumps(r) + "\n" for e in crop.kept for r in records(e))
                    own.update(solved=int(bool(crop.kept)), kept=len(crop.kept))
                    own.update(accepted=crop.accepted, masked=crop.masked)
                progress.update(first + len(some), len(problems), {})
    return counts


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    return number
