"""Rows of a text table, as spreadsheets save them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from k3.data.read import limits
from k3.data.read.files import File
from k3.data.read.record import Broken, Place, Record, plain_key
from k3.data.read.streams import DAMAGE, text_chunks
from k3.errors import UserError

_SEPARATORS = ",;\t|"
_SAMPLED_LINES, _TITLE_ROWS = 200, 20


def csv_records(file: File, keys: Collection[str]) -> Iterator[Record | Broken]:
    """The header is the row that names most of `keys`; what stands above it is a title."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_SIZE))
    lines = _lines(file)
    sample = list(islice(lines, _SAMPLED_LINES))
    layout = _layout(sample, keys, "\t" + _SEPARATORS if file.suffix == ".tsv" else _SEPARATORS)
    if layout is None:
        return
    separator, header_line, header = layout
    # Only the header can tell whether a space after a separator is layout or text.
    spaced = f"{separator} " in sample[header_line - 1]
    if twice := sorted({key for key in header if key in keys and header.count(key) > 1}):
        raise UserError(f"{file.url}:{header_line}: two columns are called `{twice[0]}`")
    for line, cells in _rows(chain(sample, lines), separator, spaced):
        place = Place(file.url, line)
        if line <= header_line or cells == ["```"]:
            continue
        if isinstance(cells, csv.Error):
            large = "field limit" in str(cells)
            yield Broken(place, limits.TOO_LARGE if large else "not valid CSV", str(cells))
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield Broken(place, "not valid CSV", f"{len(cells)} cells under {len(header)} columns")
        elif any(not cell.isascii() and DAMAGE.search(cell) for cell in cells):
            yield Broken(place, "damaged text")
        elif len(cells[0]) > 64 or _names(cells) != header:  # Joined files repeat their header.
            yield Record(place, {k: v for k, v in zip(header, cells, strict=False) if k})


def _lines(file: File) -> Iterator[str]:
    rest, count = "", 0
    for chunk in text_chunks(file):
        *whole, rest = (rest + chunk).split("\n")
        yield from (f"{line}\n" for line in whole)
        count += len(whole)
        if len(rest) > limits.RECORD_SIZE:
            raise UserError(f"{file.url}:{count + 1}: {limits.TOO_LARGE}")
    yield rest


def _rows(
    lines: Iterable[str], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Rows that are not blank. A quote that never closes costs its own line and no other."""
    source, number = iter(lines), 1
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(source, None)) is not None:
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, strict=True, skipinitialspace=spaced
            ):
                if any(cell.strip(" \t\n\xa0\ufeff\x1a") for cell in cells):
                    yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            # Most writers of tab-separated files quote nothing, so a quote there is just text.
            yield number, taken[0].rstrip("\n").split("\t") if separator == "\t" else error
            number += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _layout(
    sample: list[str], keys: Collection[str], separators: str
) -> tuple[str, int, list[str]] | None:
    """The separator, and the header's line and names."""
    hint = re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)
    best, layout = (0, False, 0, 0.0), None
    for separator in hint[1] if hint else separators:
        rows = [(n, row) for n, row in _rows(sample, separator, True) if isinstance(row, list)]
        for index, (line, cells) in islice(enumerate(rows), bool(hint), _TITLE_ROWS):
            names = _names(cells)
            known = len({name for name in names if name in keys})
            below = [len(row) == len(cells) for _, row in rows[index + 1 :]]
            several = sum(map(bool, names)) > 1
            fit = round(sum(below) / len(below), 1) if below else 0.0
            # Of two rows that name as much, the upper one is the header and the other its data.
            score = (known, several and fit >= 0.5, -line, fit)
            if layout is None or score > best:
                best, layout = score, (separator, line, names)
    return layout


def _names(cells: list[str]) -> list[str]:
    return [plain_key(cell[:100]).strip('"') for cell in cells]
