"""Parses the command line and runs one command."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from k3.config.load import split_sets
from k3.config.site import Site
from k3.lineage.local import relocate
from k3.pipeline.mistakes import exit_on_mistake

COMMANDS = {
    "run": ("run", "plan", "doctor", "keys"),
    "runs": ("show", "report", "lineage", "diff", "gc", "ui"),
    "models": ("chat", "serve", "sample", "export"),
    "eval": ("eval",),
    "experiment": ("sweep", "ablate", "scaling"),
    "data": ("data",),
    "env": ("env",),
    "bench": ("bench",),
}
"""By module. Each has `configure_<name>`, whose docstring is its help, and `execute_<name>`."""


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("k3", description="Kimi K3's whole life as one pipeline.")
    parser.add_argument("--version", action="version", version=f"k3 {version('k3')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for home, names in COMMANDS.items():
        module = importlib.import_module(f"k3.cli.{home}")
        for name in names:
            configure = getattr(module, f"configure_{name}")
            command = commands.add_parser(
                name, help=configure.__doc__, description=configure.__doc__
            )
            configure(command)
            command.add_argument(
                "--site",
                default="",
                help="a site's name, file or URL (default: $K3_SITE, or else local)",
            )
            command.set_defaults(execute=getattr(module, f"execute_{name}"))
    args = parser.parse_args(argv)
    try:
        with exit_on_mistake():
            relocate(Site().mlflow_uri)
            if "sets" in args:
                args.site, args.sets = split_sets(args.site, args.sets)
            args.execute(args)
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        notes = getattr(interrupt, "__notes__", ())
        print("\nk3: interrupted", *notes, sep="\n", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader left, as `head` does. Python's own last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
