"""HTML in which every string is text, unless it is marked as `Html`."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Sequence
from typing import Any

from kgraph.viz.dot import printable
from kgraph.viz.picture import Picture


class Html(str):
    pass


def joined(*parts: Any) -> Html:
    """Parts may be lists of parts. None is left out."""

    def markup(part: Any) -> str:
        if isinstance(part, Html) or part is None:
            return part or ""
        if isinstance(part, Iterable) and not isinstance(part, str):
            return joined(*part)
        return html.escape("\n".join(printable(line, 10**6) for line in str(part).split("\n")))

    return Html("".join(map(markup, parts)))


def tag(name: str, /, *parts: Any, **attributes: Any) -> Html:
    """`class_` and `data_op` give the attributes class and data-op."""
    pairs = ((key.strip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    start = f"<{name}" + "".join(f' {key}="{joined(value)}"' for key, value in pairs) + ">"
    return Html(start if name in ("img", "input") else f"{start}{joined(*parts)}</{name}>")


def grid(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    """Whole numbers stand to the right, and the rest to the left."""

    def entry(value: Any) -> Html:
        is_number = isinstance(value, int)
        return tag("td", f"{value:,}" if is_number else value, style=None if is_number else "text-align:left")

    head = tag("tr", (tag("th", heading, style="text-align:left") for heading in headings)) if headings else None
    return tag("table", head, (tag("tr", map(entry, row)) for row in rows))


def image(picture: Picture) -> Html:
    """As an image and not inline, since notebook viewers strip inline SVG."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture._render('svg')).decode()}"
    return tag("img", src=source, alt=picture._title, style="max-width:100%")
