"""HTML from small functions. Whatever is not already `Html` is escaped, so names from models and users stay text.

Numbers are written as text in real tables, because GitHub strips CSS and may strip SVG.
"""

import html
from collections.abc import Collection, Iterable, Sequence

from easydel_widgets.theme import TONES


class Html(str):
    """Markup that is safe as it stands. `+` and f-strings give plain text again: combine with `join`."""


def join(*parts: object) -> Html:
    """The parts one after another, escaped unless they are `Html`. A None is left out."""
    return Html("".join(p if isinstance(p, Html) else html.escape(str(p)) for p in parts if p is not None))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An HTML or SVG element. `class_` gives `class`, `text_anchor` gives `text-anchor`, and a None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def _attribute(value: object) -> str:
    return f"{round(value, 2):g}" if isinstance(value, float) else html.escape(str(value))


BREAK = Html("<br>")


def mono(text: object) -> Html:
    return tag("code", text)


def muted(*parts: object) -> Html:
    return tag("span", *parts, class_="edw-muted")


def section(title: object, caption: object, *body: object) -> Html:
    """A titled part of a view. The caption gives the units, and says whether numbers are exact or estimated."""
    return join(tag("h4", title), tag("p", muted(caption)) if caption else None, *body)


def columns(*parts: object) -> Html:
    """Side by side, or stacked where the notebook is narrow."""
    return tag("div", *(tag("div", part) for part in parts), class_="edw-columns")


def details(summary: object, *body: object) -> Html:
    """Folded away until clicked."""
    return tag("details", tag("summary", summary), *body)


def notice(*parts: object, tone: str = "warning") -> Html:
    """A sentence that stands out. `tone` is good, info, warning or bad."""
    role = "alert" if tone == "bad" else None
    return tag("p", *parts, class_="edw-notice", style=f"border-color:{TONES[tone]}", role=role)


def stats(*figures: tuple[object, object]) -> Html:
    """A view's headline numbers, as `(value, label)` pairs."""
    cells = (tag("td", tag("b", value), BREAK, muted(label)) for value, label in figures)
    return tag("table", tag("tr", *cells), class_="edw-stats")


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    wrap: Collection[str] = (),
    picked: Collection[int] = (),
    height: int | None = None,
) -> Html:
    """`right` and `wrap` name the columns of numbers and of prose; `picked` rows stand out; `height` scrolls."""
    aligns = ["right" if name in right else None for name in header]
    styles = [{"align": a, "class_": "edw-wrap" if n in wrap else None} for n, a in zip(header, aligns, strict=True)]
    head = tag("tr", *(tag("th", name, align=align) for name, align in zip(header, aligns, strict=True)))
    body = (
        tag(
            "tr",
            *(tag("td", cell, **style) for cell, style in zip(row, styles, strict=True)),
            class_="edw-picked" if index in picked else None,
        )
        for index, row in enumerate(rows)
    )
    whole = tag("table", tag("thead", head), tag("tbody", *body))
    return tag("div", whole, class_="edw-scroll", style=height and f"max-height:{height}px")
