"""Write a model to a folder in the official Hugging Face layout."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from k3.artifacts.store import Store
from k3.cli.options import add_model
from k3.config import load_site
from k3.errors import UserError
from k3.launch.models import find_model, model_folder


def configure(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")


def execute(args: Namespace) -> None:
    store = Store(load_site(args.site).store_url)
    source = model_folder(store, find_model(store, args.model))
    from k3.checkpoint import convert

    try:
        convert(source, args.folder)
    except OSError as error:
        raise UserError(f"{error.filename or args.folder}: {error.strerror}") from error
    print(args.folder.resolve())
