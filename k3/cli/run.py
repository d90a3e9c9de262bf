"""The commands that take a recipe: `run`, `plan` and `keys`; and `doctor`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from k3.cli.options import add_json, add_recipe, add_sets, print_json
from k3.config import load_recipe, load_site
from k3.config.reference import explain, reference


def configure_run(parser: ArgumentParser) -> None:
    """Run a recipe's stages; finished ones are found, and interrupted ones resume."""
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


def execute_run(args: Namespace) -> None:
    # The workflow checks these too, but only after the seconds that Flyte takes to load.
    load_recipe(args.recipe, args.sets)
    site = load_site(args.site)
    from k3.pipeline.ranks import launched

    def lead() -> None:
        from k3.workflows.lifecycle import lifecycle

        lifecycle(
            recipe=args.recipe, site=args.site, sets=args.sets, until=args.until, reuse=args.reuse
        )

    # Under torchrun the first rank runs the workflow, and the others join its training stages.
    launched(site.compute, lead)


def configure_plan(parser: ArgumentParser) -> None:
    """Check a recipe, and estimate its memory, traffic and time on a site, running nothing."""
    add_recipe(parser)
    parser.add_argument(
        "--until", default="release", metavar="STAGE", help="plan only this stage and what it needs"
    )
    parser.add_argument(
        "--online", action="store_true", help="also check what the recipe takes from the Hub"
    )
    parser.add_argument(
        "--bundle",
        action="store_true",
        help="print the whole recipe with the modules beside it, to hand to a cluster",
    )
    add_json(parser)


def execute_plan(args: Namespace) -> None:
    recipe, site = load_recipe(args.recipe, args.sets), load_site(args.site)
    if args.bundle:
        from k3.pipeline.keys import bundled

        return print_json(bundled(recipe))
    from k3.pipeline.forecast import forecast, print_forecast

    document = forecast(recipe, site, args.until, online=args.online)
    if args.json:
        print_json(document)
    else:
        print_forecast(document)


def configure_doctor(parser: ArgumentParser) -> None:
    """Try what a run on the site will need, and name the remedy for what fails."""
    add_sets(parser)
    add_json(parser)


def execute_doctor(args: Namespace) -> None:
    from k3.pipeline import doctor
    from k3.pipeline.ranks import launched

    site = load_site(args.site, args.sets)
    with redirect_stdout(sys.stderr):
        findings = launched(site.compute, lambda: doctor.examine_here(site))
    if findings is None:  # Under torchrun, the first rank speaks.
        return
    if args.json:
        print_json(findings)
    else:
        print(*findings, sep="\n")
    if site.flyte:
        print("For the containers, launch the workflow `doctor` on the cluster.", file=sys.stderr)
    if not all(finding.ok for finding in findings):
        sys.exit(1)


def configure_keys(parser: ArgumentParser) -> None:
    """Describe the keys of recipes and sites."""
    parser.add_argument(
        "key", nargs="?", metavar="KEY", help="a section or a key, such as sft.optimizer"
    )


def execute_keys(args: Namespace) -> None:
    print(explain(args.key) if args.key else reference(), end="")
