"""Building markup in which a plain string is always text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest

from shapespec.report.text import plural, printable

MAX_ROWS, MAX_ITEMS = 30, 200


class Markup(str):
    """What holds none of the user's text, or holds it escaped."""


Content = str | None | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: object) -> Markup:
    """`class_` is `class`, and `aria_label` is `aria-label`."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{given}>{joined(content)}</{name}>")


def table(
    head: Sequence[str], rows: Sequence[Sequence[Content]], marked: Sequence[bool] = ()
) -> Markup | None:
    """In a narrow window, one of many columns is shown row by row, each cell with its label."""
    header = tag("thead", tag("tr", (tag("th", text, scope="col") for text in head)))
    body = (
        tag(
            "tr",
            (tag("td", cell, data_label=label) for label, cell in zip(head, row, strict=True)),
            class_="marked" if is_marked else None,
        )
        for row, is_marked in zip_longest(rows, marked)
    )
    kind = "wide" if len(head) > 2 else None
    return tag("table", header, tag("tbody", body), class_=kind) if rows else None


def items(lines: Sequence[str]) -> Content:
    listed = tag("ul", (tag("li", line) for line in lines[:MAX_ITEMS]))
    return [listed, cut(len(lines) - MAX_ITEMS, "line")] if lines else None


def cut(count: int, noun: str, nouns: str | None = None, where: str = "--json") -> Markup | None:
    """Says what the page leaves out, if it does."""
    more = plural(count, f"more {noun}", nouns and f"more {nouns}")
    return tag("p", f"Not shown: {more}, which {where} has.", class_="cut") if count > 0 else None


def joined(content: Content) -> Markup:
    if content is None or isinstance(content, Markup):
        return Markup(content or "")
    if isinstance(content, str):
        return Markup(escape(printable(content), quote=False))
    return Markup("".join(map(joined, content)))


def _attribute(value: object) -> str:
    return value if isinstance(value, Markup) else escape(printable(str(value)))
