"""Small SVG charts, quick enough to redraw on every keystroke. Text and rules take the notebook's text colour."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from easydel_widgets.markup import Html, join, tag
from easydel_widgets.theme import BLUE, heat_color

Format = Callable[[float], str]
CHARACTER = 6.4  # the width of a label's character, for margins


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def svg(width: float, height: float, *shapes: object, title: str | None = None) -> Html:
    """A picture that shrinks with the notebook. `title` is for screen readers."""
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", *shapes, width=width, height=height, viewBox=box, font_size=11, role="img", aria_label=title)


def rect(x: float, y: float, width: float, height: float, fill: str, tip: str | None = None, **style: Any) -> Html:
    return tag("rect", tip and tag("title", tip), x=x, y=y, width=width, height=height, fill=fill, **style)


def label(x: float, y: float, text: object, anchor: str = "middle", fill: str = "currentColor", **style: Any) -> Html:
    """Text whose middle is at height `y`."""
    return tag("text", text, x=x, y=y, dy=".35em", text_anchor=anchor, fill=fill, **style)


def line(x1: float, y1: float, x2: float, y2: float, stroke: str = "currentColor", **style: Any) -> Html:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=stroke, **style)


def swatch(color: str) -> Html:
    return svg(10, 10, rect(0, 0, 10, 10, color, rx=2))


def legend(colors: Mapping[str, str]) -> Html:
    return tag("p", *(join(tag("span", swatch(c), " ", name, class_="edw-key"), " ") for name, c in colors.items()))


def bar(parts: Iterable[tuple[float, str]], full: float, *, limit: float | None = None, width: int = 90) -> Html:
    """A stacked bar of `(value, colour)` parts for a table cell, on a scale that ends at `full`. `limit` is a rule."""
    scale, left = width / (full or 1), 0.0
    shapes = [rect(0, 3, width, 10, "#808080", opacity=0.14)]
    for value, color in parts:
        shapes.append(rect(left, 3, value * scale, 10, color))
        left += value * scale
    if limit is not None:
        shapes.append(line(limit * scale, 0, limit * scale, 16, stroke_width=1.5))
    return svg(width, 16, *shapes)


class Axis(NamedTuple):
    """One axis of a `Plot`. Values on a `log` axis must be positive."""

    title: str
    low: float
    high: float
    format: Format = number
    log: bool = False
    whole: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value is, from 0 to 1."""
        low, high, value = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        return float((value - low) / (high - low)) if high > low else 0.5

    def ticks(self, count: int) -> list[float]:
        """About `count` round values."""
        if self.high <= self.low:
            return [self.low]
        if self.log and self.high / self.low >= 10:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            steps = (1, 3) if len(powers) <= count else (1,)
            values = [step * 10.0**power for power in powers[:: -(-len(powers) // (count + 2))] for step in steps]
            return [value for value in values if self.low <= value <= self.high]
        rough = max((self.high - self.low) / count, 1 if self.whole else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


class Plot:
    """Axes with a grid. Add marks in data coordinates, then `render`."""

    def __init__(self, x: Axis, y: Axis, width: int = 440, height: int = 210) -> None:
        self.x_axis, self.y_axis, self.width, self.height = x, y, width, height
        widest = max((len(y.format(tick)) for tick in y.ticks(5)), default=1)
        self.left, self.right, self.top, self.bottom = 28 + CHARACTER * widest, width - 16, 10, height - 36
        self.marks: list[Html] = []

    def x(self, value: float) -> float:
        return self.left + self.x_axis.share(value) * (self.right - self.left)

    def y(self, value: float) -> float:
        return self.bottom - self.y_axis.share(value) * (self.bottom - self.top)

    def curve(self, xs: Iterable[float], ys: Iterable[float], color: str = BLUE, **style: Any) -> None:
        """A line through the finite points."""
        points = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in zip(xs, ys, strict=True) if math.isfinite(y))
        style = {"stroke_width": 1.8, "stroke_linejoin": "round"} | style
        self.marks.append(tag("polyline", points=points, fill="none", stroke=color, **style))

    def dot(self, x: float, y: float, color: str = BLUE, tip: str | None = None, radius: float = 3.5) -> None:
        self.marks.append(tag("circle", tip and tag("title", tip), cx=self.x(x), cy=self.y(y), r=radius, fill=color))

    def column(self, start: float, end: float, value: float, color: str = BLUE, tip: str | None = None) -> None:
        """A bar that stands on the x axis."""
        left, top = self.x(start), self.y(value)
        self.marks.append(rect(left, top, self.x(end) - left, self.bottom - top, color, tip))

    def rule(self, x: float, color: str = "currentColor", **style: Any) -> None:
        """A vertical line."""
        self.marks.append(line(self.x(x), self.top, self.x(x), self.bottom, color, **style))

    def render(self) -> Html:
        x, y, middle = self.x_axis, self.y_axis, (self.top + self.bottom) / 2
        frame = [line(self.left, self.bottom, self.right, self.bottom, opacity=0.6)]
        for tick in y.ticks(5):
            frame.append(line(self.left, self.y(tick), self.right, self.y(tick), opacity=0.18))
            frame.append(label(self.left - 6, self.y(tick), y.format(tick), "end"))
        for tick in x.ticks(max(int(self.right - self.left) // 60, 3)):
            frame.append(line(self.x(tick), self.bottom, self.x(tick), self.bottom + 3, opacity=0.6))
            frame.append(label(self.x(tick), self.bottom + 12, x.format(tick)))
        frame.append(label((self.left + self.right) / 2, self.height - 8, x.title))
        frame.append(label(8, middle, y.title, transform=f"rotate(-90 8 {middle:g})"))
        return svg(
            self.width, self.height, tag("g", *frame, opacity=0.78), *self.marks, title=f"{y.title} by {x.title}"
        )


def heat_map(
    rows: Sequence[str],
    columns: Sequence[object],
    cells: Mapping[tuple[int, int], float],
    scale: Axis,
    *,
    column_title: str = "layer",
    picked: tuple[int, int] | None = None,
    width: int = 920,
) -> Html:
    """`cells` by `(row, column)` index, coloured along `scale`, with a colour bar. It stays legible at 126 columns."""
    left, tall = 10 + CHARACTER * max(map(len, rows), default=0), 18
    wide = min((width - left - 8) / max(len(columns), 1), 44)
    gap, bottom = (1 if wide > 8 else 0), len(rows) * tall + 2
    shapes = [label(left - 6, 2 + (row + 0.5) * tall, name, "end") for row, name in enumerate(rows)]
    for (row, column), value in cells.items():
        tip = f"{rows[row]}, {column_title} {columns[column]}: {scale.format(value)}"
        color = heat_color(scale.share(max(value, scale.low))) if math.isfinite(value) else "#808080"
        shapes.append(rect(left + column * wide, 2 + row * tall, wide - gap, tall - 1, color, tip))
    if picked is not None:
        x, y = left + picked[1] * wide, 2 + picked[0] * tall
        shapes.append(rect(x, y, wide - gap, tall - 1, "none", stroke="#ffffff", stroke_width=3.5))
        shapes.append(rect(x, y, wide - gap, tall - 1, "none", stroke="#111111", stroke_width=1.5))
    every = math.ceil((8 + CHARACTER * max((len(str(name)) for name in columns), default=1)) / wide)
    shapes += [label(left + (i + 0.5) * wide, bottom + 9, columns[i]) for i in range(0, len(columns), every)]
    shapes.append(label(left - 6, bottom + 9, column_title, "end", opacity=0.72))

    low, high, y = scale.format(scale.low), f"{scale.format(scale.high)}  {scale.title}", bottom + 30
    start = left + CHARACTER * len(low) + 6
    shapes += [rect(start + 5 * step, y - 5, 5.4, 10, heat_color(step / 23)) for step in range(24)]
    shapes += [label(start - 6, y, low, "end"), label(start + 126, y, high, "start")]
    extent = max(left + wide * len(columns) + 8, start + 130 + CHARACTER * len(high))
    return svg(extent, y + 10, tag("g", *shapes, shape_rendering="crispEdges"), title=scale.title)
