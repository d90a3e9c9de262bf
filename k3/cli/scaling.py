"""Train a ladder of sizes, fit loss against compute, and predict the largest."""

from argparse import ArgumentParser, Namespace

from k3.cli.experiment import add_experiment, launch


def configure(parser: ArgumentParser) -> None:
    add_experiment(parser)


def execute(args: Namespace) -> None:
    from k3.workflows.scaling import scaling

    launch(args, lambda: scaling(experiment=args.experiment, site=args.site, sets=args.sets))
