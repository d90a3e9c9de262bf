"""Measure a model or an endpoint on held-out data, alone or against another."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.cli.options import add_json, add_sets
from k3.config.evaluate import PARTS
from k3.config.tasks import EFFORTS
from k3.errors import InfrastructureError


def configure_eval(parser: ArgumentParser) -> None:
    """Measure a model or an endpoint on held-out data, alone or against another."""
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a stage of the latest run, a folder, a Hub name, or a name at --url",
    )
    add("--url", help="an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    add("--api-key-env", metavar="VARIABLE", help="holds that endpoint's key")
    add("--against", metavar="MODEL", help="compare with it, or with its saved replies.jsonl")
    add("--against-url", metavar="URL", help="its endpoint")
    add("--against-api-key-env", metavar="VARIABLE", help="holds that endpoint's key")
    add(
        "--efforts",
        default=",".join(EFFORTS),
        metavar="LOW,HIGH,MAX",
        help="what endpoints call the efforts; '' sends none (default: %(default)s)",
    )
    add("--concurrency", type=int, default=8, metavar="N", help="requests in flight (default: 8)")
    add("--only", action="append", choices=PARTS, help="measure this part; repeatable")
    add("--text", metavar="FILES", help="for bits per byte (default: the run's held-out text)")
    add("--recipe", help="default: the recipe of the model's run")
    add_sets(parser)
    add = parser.add_argument_group("a file of problems, in place of the recipe's").add_argument
    add("--file", help="questions with answers, programs with tests, IFEval's or BFCL's file")
    add("--env", metavar="NAME", help="the environment that scores it (default: by its records)")
    add("--reward", action="append", metavar="MODULE:FUNCTION", help="scores prompts; repeatable")
    add("--limit", type=int, metavar="N", help="a seeded sample of this many problems")
    add("--max-tokens", type=int, metavar="N", help="of a reply (default: 1024)")
    add("--effort", choices=EFFORTS, help="default: the model's own")
    add("--out", type=Path, metavar="FILE", help="a new JSONL file (default: in K3_HOME/replies)")
    add_json(parser)


def execute_eval(args: Namespace) -> None:
    from k3.cli.evaluation import evaluate

    try:
        passed = evaluate(args)
    except InfrastructureError as error:
        raise SystemExit(f"k3: {error}") from None
    if not passed:
        raise SystemExit(1)
