"""Measure speed against peers, as ratios within one run."""

import importlib
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from k3.cli.benchmarks import NAMES, PUBLISHED
from k3.cli.benchmarks.ratio import Ratio
from k3.cli.options import add_json, print_json
from k3.config import load_site
from k3.errors import UserError
from k3.pipeline.models import find_model, model_folder
from k3.pipeline.report.terminal import console, table
from k3.records.store import Store


def configure_bench(parser: ArgumentParser) -> None:
    """Measure speed against peers, as ratios within one run."""
    parser.add_argument("name", nargs="?", choices=NAMES, help="one benchmark (default: all)")
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="for serve (default: a small one, trained first), "
        "and for sampling and grpo (default: SmolLM2-135M-Instruct, from the Hub)",
    )
    parser.add_argument("--steps", type=int, help="for sampling and grpo (default: 2)")
    add_json(parser)


def execute_bench(args: Namespace) -> None:
    site, models = load_site(args.site), []
    if args.model is not None:
        if args.name not in ("serve", *PUBLISHED):
            raise UserError(f"`k3 bench {args.name}` takes no MODEL; serve, sampling and grpo do")
        store = Store(site.store_url)
        models = [model_folder(store, find_model(store, args.model))]
    options = {} if args.steps is None else {"steps": args.steps}
    if options and (args.name not in PUBLISHED or args.steps < 1):
        raise UserError("--steps takes 1 or more, for `k3 bench sampling` or `k3 bench grpo`")
    ratios: list[Ratio] = []
    with redirect_stdout(sys.stderr):
        for name in [args.name] if args.name else NAMES:
            for ratio in importlib.import_module(f"k3.cli.benchmarks.{name}").measure(
                site.compute, *models, **options
            ):
                print(f"{ratio.name}: {ratio.ratio:.3g} ({ratio.detail})")
                ratios.append(ratio)
    if args.json:
        print_json([vars(ratio) | {"met": ratio.met} for ratio in ratios])
        return
    rows = table("benchmark", "ratio", "target", "met")
    for ratio in ratios:
        target = f"{'≤' if ratio.at_most else '≥'} {ratio.target:g}"
        rows.add_row(ratio.name, f"{ratio.ratio:.3g}", target, "yes" if ratio.met else "no")
    console().print(rows)
