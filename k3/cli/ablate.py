"""Compare an experiment's arms at equal compute, each at its best learning rate."""

from argparse import ArgumentParser, Namespace

from k3.cli.experiment import add_experiment, launch


def configure(parser: ArgumentParser) -> None:
    add_experiment(parser)


def execute(args: Namespace) -> None:
    from k3.workflows.ablate import ablate

    launch(args, lambda: ablate(experiment=args.experiment, site=args.site, sets=args.sets))
