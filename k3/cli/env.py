"""Prove an environment's verifier, watch a model play one, or write problems from a corpus."""

import importlib
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace

from k3.cli.options import add_json, add_sets
from k3.errors import InfrastructureError

ENV = "a built-in environment's name, or package.module:Class"


def configure_env(parser: ArgumentParser) -> None:
    """Prove an environment's verifier, watch a model play one, or write problems from a corpus."""
    actions = parser.add_subparsers(title="actions", dest="action", required=True)

    def action(name: str, summary: str) -> ArgumentParser:
        own = actions.add_parser(name, help=summary, description=summary)
        own.add_argument("--site", default=SUPPRESS, help="a site's name or file")
        own.add_argument(
            "--url", help="an OpenAI-compatible endpoint, such as http://localhost:8000/v1"
        )
        own.add_argument("--api-key-env", metavar="VARIABLE", help="holds the endpoint's key")
        add_json(own)
        return own

    check = action("check", "Score reference, empty, random and cheating policies.")
    check.add_argument("env", metavar="ENV", nargs="?", help=f"{ENV} (default: all)")
    check.add_argument("--problems", type=_positive, metavar="N", help="at each level")
    _add_entry(check)

    play = action("play", "Run a model in an environment, and show the transcript.")
    play.add_argument("env", metavar="ENV", help=ENV)
    play.add_argument("--episodes", type=_positive, default=1, metavar="N", help="(default: 1)")
    _add_entry(play)

    synthesize = action("synthesize", "Write questions from a corpus, for knowledge or search.")
    synthesize.add_argument("corpus", metavar="CORPUS", help="a file, folder or glob of documents")
    synthesize.add_argument("out", metavar="OUT", help="a new JSONL file")
    synthesize.add_argument("--count", type=_positive, default=100, help="questions (default: 100)")
    synthesize.add_argument("--concepts", type=_positive, default=60, help="at most (default: 60)")
    synthesize.add_argument("--graph", metavar="FILE", help="also write the graph, to a new file")

    for own in (play, synthesize):
        own.add_argument(
            "--model", required=True, help="its name at --url; else a stage, a folder or a Hub name"
        )
        own.add_argument("--seed", type=int, default=0, help="chooses the problems (default: 0)")
        own.add_argument("--temperature", type=float, default=0.0, help="(default: 0)")
        own.add_argument(
            "--max-tokens",
            type=_positive,
            metavar="N",
            default=4096,
            help="a reply's (default: 4096)",
        )


def execute_env(args: Namespace) -> None:
    try:
        getattr(importlib.import_module("k3.cli.env_actions"), args.action)(args)
    except InfrastructureError as error:
        raise SystemExit(f"k3: {error}") from None


def _add_entry(parser: ArgumentParser) -> None:
    parser.add_argument("--level", type=_positive, metavar="N", help="1 is the easiest")
    parser.add_argument("--file", help="problems to draw from")
    parser.add_argument(
        "--columns", metavar="YAML", help="roles of the file's columns, such as '{Q: prompt}'"
    )
    parser.add_argument(
        "--options", metavar="YAML", help="the class's arguments, such as '{lines: 99}'"
    )
    parser.add_argument(
        "--recipe", help="take ENV's entry, with its harness, and the judge from it"
    )
    parser.add_argument("--judge", metavar="MODEL", help="a model that judges, named as --model is")
    add_sets(parser)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)
