"""Show a file's records as the pipeline reads them."""

import sys
from argparse import ArgumentParser, Namespace
from itertools import islice

from k3.cli.options import add_json, print_json
from k3.data.read.files import MAX_BROKEN
from k3.errors import UserError

CHECKED = 5000
"""Records that are read, though fewer are shown. A large corpus is not read to its end."""


def configure_data(parser: ArgumentParser) -> None:
    """Show a file's records as the pipeline reads them."""
    parser.add_argument("action", choices=["preview"])
    parser.add_argument("file", metavar="FILE", help="a file, a folder, a glob or an fsspec URL")
    parser.add_argument(
        "--as", dest="kind", choices=["text", "chat", "tasks"], help="default: by the records' keys"
    )
    parser.add_argument("--field", help="the key or column that holds the text")
    parser.add_argument(
        "--limit", type=int, metavar="N", help="records to show (default: 5, or all with --json)"
    )
    parser.add_argument(
        "--max-broken",
        type=float,
        default=MAX_BROKEN,
        metavar="SHARE",
        help="of the records, that may be set aside (default: %(default)s)",
    )
    add_json(parser)


def execute_data(args: Namespace) -> None:
    from k3.data.preview import detect_kind, previews
    from k3.data.read.records import whole

    if args.limit is not None and args.limit < 0:
        raise UserError(f"--limit must be 0 or more, not {args.limit}")
    if not 0 <= args.max_broken <= 1:
        raise UserError(f"--max-broken is a share from 0 to 1, not {args.max_broken}")
    kind = args.kind or ("text" if args.field else detect_kind(args.file))
    limit = args.limit if args.limit is not None else sys.maxsize if args.json else 5
    shown, count = [], 0
    records = previews(args.file, kind, args.field)
    checked = islice(records, max(limit, CHECKED))
    for count, preview in enumerate(whole(checked, args.file, args.max_broken), 1):
        if count <= limit:
            shown.append(preview)
    if args.json:
        print_json([preview.document() for preview in shown])
        return

    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False, soft_wrap=True)
    for preview in shown:
        console.print(Text(_visible(str(preview.place)), "bold"))
        spans = ((_visible(text), "green" if trained else "") for text, trained in preview.spans)
        console.print(Text.assemble(*spans))
        for key, value in preview.notes.items():
            console.print(Text.assemble((f"{key}: ", "cyan"), _visible(value)))
        console.print()
    legend = "; the loss is on what is green" if kind == "chat" else ""
    more = "" if next(records, None) is None else "more than "
    console.print(Text(f"{more}{count:,} records, read as {kind}; {len(shown):,} shown{legend}"))


def _visible(text: str, longest: int = 4000) -> str:
    """A record must not be able to steer the terminal."""
    if len(text) > longest:
        text = f"{text[:longest]}… ({len(text) - longest:,} more characters)"
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
