"""k3's pages: HTML in which every string is text, unless this module made it."""

import html
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import TypeAlias

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Html(str):
    __slots__ = ()


Children: TypeAlias = str | Iterable["Children"] | None


def join(content: Children) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return Html(html.escape(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], content)))
    return Html("".join(map(join, content or ())))


def tag(name: str, /, *content: Children, **attributes: str | float | None) -> Html:
    """`tag("p.note.wide", …)` has two classes, and `font_size` is the attribute `font-size`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(content)}</{name}>")


def _value(value: str | float) -> str:
    """A slice is a plain string, so markup is escaped here too."""
    return join(value[:]) if isinstance(value, str) else f"{round(value, 2):g}"


def document(title: str, *content: Children) -> str:
    """One file, which runs no script and loads nothing."""
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    )
    style = tag("style", Html(files("k3.records").joinpath("page.css").read_text("utf-8")))
    parts = tag("head", head, tag("title", title), style), tag("body", tag("main", content))
    return f"<!doctype html>\n{tag('html', parts, lang='en')}\n"


def table(
    head: Sequence[str], rows: Iterable[Sequence[Children]], right: Sequence[str] = ()
) -> Html:
    def row(kind: str, cells: Sequence[Children]) -> Html:
        named = zip(head, cells, strict=True)
        return tag("tr", (tag(kind + (".right" if h in right else ""), cell) for h, cell in named))

    return tag("div.scroll", tag("table", row("th", head), (row("td", cells) for cells in rows)))


def card(title: str, note: str, *content: Children, span: int = 4) -> Html:
    """`span` is in twelfths of the page's width."""
    caption = tag("figcaption", tag("h3", title), note and tag("p", note))
    return tag(f"figure.span-{span}", caption, content)


def count(value: float) -> str:
    """1.8M, to three figures."""
    for size, unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"
