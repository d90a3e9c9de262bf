"""Train and measure a recipe at several values and seeds, sharing the stages that agree."""

from argparse import ArgumentParser, Namespace

from k3.cli.experiment import launch
from k3.cli.options import add_json, add_recipe


def configure(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a key of the recipe and its values; several give every combination",
    )
    parser.add_argument(
        "--until", default="pretrain-4", metavar="STAGE", help="the stage whose model is measured"
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="trials of each")
    parser.add_argument(
        "--seeds-from",
        default="pretrain-1",
        metavar="STAGE",
        help="the first stage that differs from seed to seed",
    )
    add_json(parser)


def execute(args: Namespace) -> None:
    from k3.workflows.sweep import sweep

    names = ("recipe", "over", "until", "seeds", "seeds_from", "site", "sets")
    launch(args, lambda: sweep(**{name: getattr(args, name) for name in names}))
