"""Describe the keys of recipes and sites."""

from argparse import ArgumentParser, Namespace

from k3.config.reference import explain, reference


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "key", nargs="?", metavar="KEY", help="a section or a key, such as sft.optimizer"
    )


def execute(args: Namespace) -> None:
    print(explain(args.key) if args.key else reference(), end="")
