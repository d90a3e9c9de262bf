"""Write a model to a folder in the official Hugging Face layout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.artifacts.store import Store
from k3.cli.options import add_model
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_model, model_folder
from k3.records.manifest import Manifest
from k3.stages.identity import IMPORT


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    model = find_model(store, args.model)
    source = model_folder(store, model)
    from k3.checkpoint import convert
    from k3.stages.card import write_card

    try:
        convert(source, args.folder)
        # A release has its card already, and an import its makers'.
        if isinstance(model, Manifest) and model.stage not in ("release", IMPORT):
            write_card(args.folder, model.address, store.ancestry([model]))
    except OSError as error:
        raise UserError(f"{error.filename or args.folder}: {error.strerror}") from error
    print(args.folder.resolve())
