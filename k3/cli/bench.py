"""Measure speed against peers, as ratios within one run."""

import importlib
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from k3.bench import NAMES
from k3.bench.ratio import Ratio
from k3.cli.options import add_json, print_json
from k3.config import load_site
from k3.launch.report import console, table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", choices=NAMES, help="one benchmark (default: all)")
    add_json(parser)


def execute(args: Namespace) -> None:
    compute = load_site(args.site).compute
    ratios: list[Ratio] = []
    with redirect_stdout(sys.stderr):
        for name in [args.name] if args.name else NAMES:
            for ratio in importlib.import_module(f"k3.bench.{name}").measure(compute):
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
