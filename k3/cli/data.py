"""Show a file's records as the pipeline reads them."""

import sys
from argparse import ArgumentParser, Namespace
from itertools import islice
from typing import get_args

from k3.cli.options import add_json, print_json
from k3.config.data import ColumnRole, Columns
from k3.config.load import suggest
from k3.data.read.files import MAX_BROKEN
from k3.errors import UserError, visible

CHECKED = 5000
"""Records that are read, though fewer are shown. A large corpus is not read to its end."""


def configure_data(parser: ArgumentParser) -> None:
    """Show a file's records as the pipeline reads them."""
    parser.add_argument("action", choices=["preview"])
    parser.add_argument("file", metavar="FILE", help="a file, a folder, a glob or an fsspec URL")
    parser.add_argument(
        "--as",
        dest="kind",
        choices=["text", "chat", "tasks", "prompts"],
        help="default: by the records' keys",
    )
    parser.add_argument("--field", help="the key or column that holds the text")
    parser.add_argument(
        "--column",
        dest="columns",
        action="append",
        default=[],
        metavar="NAME=ROLE",
        help="give a key or column a role, as a recipe's `columns` does; repeatable",
    )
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
    from k3.data.read.records import Reading, whole

    if args.limit is not None and args.limit < 0:
        raise UserError(f"--limit must be 0 or more, not {args.limit}")
    if not 0 <= args.max_broken <= 1:
        raise UserError(f"--max-broken is a share from 0 to 1, not {args.max_broken}")
    reading = Reading(_columns(args.columns))
    kind = args.kind or ("text" if args.field else detect_kind(args.file, reading))
    if args.field and kind == "text":
        reading.columns[args.field] = "text"
    limit = args.limit if args.limit is not None else sys.maxsize if args.json else 5
    shown, count = [], 0
    records = previews(args.file, kind, reading)
    checked = islice(records, max(limit, CHECKED))
    with reading.reported(args.file):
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


def _columns(assignments: list[str]) -> Columns:
    roles: dict[str, ColumnRole] = {role: role for role in get_args(ColumnRole)}
    columns = {}
    for assignment in assignments:
        name, _, role = assignment.rpartition("=")
        if not name:
            raise UserError(f"--column {assignment}: expected NAME=ROLE, such as Frage=prompt")
        if role not in roles:
            raise UserError(f"--column {assignment}: `{role}` is no role; {suggest(role, roles)}")
        columns[name] = roles[role]
    return columns


def _visible(text: str, longest: int = 4000) -> str:
    more = f"… ({len(text) - longest:,} more characters)" * (len(text) > longest)
    return visible(text[:longest]) + more
