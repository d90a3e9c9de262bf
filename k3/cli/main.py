"""Parses the command line and runs one command."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from k3.launch.mistakes import exit_on_mistake

COMMANDS = (
    "run",
    "plan",
    "keys",
    "show",
    "report",
    "lineage",
    "diff",
    "gc",
    "ui",
    "chat",
    "serve",
    "eval",
    "sample",
    "export",
    "sweep",
    "ablate",
    "scaling",
    "data",
    "env",
    "bench",
)


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("k3", description="Kimi K3's whole life as one pipeline.")
    parser.add_argument("--version", action="version", version=f"k3 {version('k3')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"k3.cli.{name}")
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary)
        module.configure(command)
        command.add_argument(
            "--site", default="", help="a site's name or file (default: $K3_SITE, or else local)"
        )
        command.set_defaults(execute=module.execute)
    args = parser.parse_args(argv)
    try:
        with exit_on_mistake():
            args.execute(args)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nk3: interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader left, as `head` does. Python's own last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
