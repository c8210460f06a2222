"""Building markup in which a plain string is always text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from shapespec.report.text import printable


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
    return Markup(f"<{name}{given}>{_joined(content)}</{name}>")


def table(label: str, head: Iterable[str], rows: Iterable[Iterable[Content]]) -> Markup:
    """It scrolls by itself in a narrow window, also from the keyboard."""
    header = tag("thead", tag("tr", (tag("th", text, scope="col") for text in head)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return scrolling(label, tag("table", header, body))


def scrolling(label: str, *content: Content) -> Markup:
    return tag("div", content, class_="scroll", tabindex=0, role="region", aria_label=label)


def _attribute(value: object) -> str:
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def _joined(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return escape(printable(content), quote=False)
    return "".join(map(_joined, content))
