"""Check a recipe, and estimate its memory, traffic and time on a site without running anything."""

from argparse import ArgumentParser, Namespace

from k3.cli.options import add_json, add_recipe, print_json
from k3.config import load_recipe, load_site


def configure(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--until", default="release", metavar="STAGE", help="plan only this stage and what it needs"
    )
    parser.add_argument(
        "--online", action="store_true", help="also check what the recipe takes from the Hub"
    )
    add_json(parser)


def execute(args: Namespace) -> None:
    recipe, site = load_recipe(args.recipe, args.sets), load_site(args.site)
    from k3.launch.forecast import forecast, print_forecast

    document = forecast(recipe, site, args.until, online=args.online)
    if args.json:
        print_json(document)
    else:
        print_forecast(document)
