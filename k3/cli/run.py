"""Run a recipe's stages; finished ones are found, and interrupted ones resume."""

from argparse import ArgumentParser, Namespace

from k3.cli.options import add_recipe
from k3.config import load_recipe, load_site


def configure(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--until", default="release", metavar="STAGE", help="run only this stage and what it needs"
    )
    parser.add_argument(
        "--reuse",
        action="append",
        default=[],
        metavar="STAGE",
        help="keep a stage and its ancestors in spite of edits to the code; repeatable",
    )


def execute(args: Namespace) -> None:
    # The workflow checks these too, but only after the seconds that Flyte takes to load.
    load_recipe(args.recipe, args.sets)
    site = load_site(args.site)
    from k3.stages.ranks import launched

    def lead() -> None:
        from k3.workflows.lifecycle import lifecycle

        lifecycle(
            recipe=args.recipe, site=args.site, sets=args.sets, until=args.until, reuse=args.reuse
        )

    # Under torchrun the first rank runs the workflow, and the others join its training stages.
    launched(site.compute, lead)
