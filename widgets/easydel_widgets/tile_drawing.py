"""A tiling as a picture. The last dimension runs across, and all the others down."""

import math
from typing import TYPE_CHECKING, NamedTuple

from easydel.analysis.tiles import Box, Tiling
from easydel_widgets import charts
from easydel_widgets.markup import Html, join, muted, tag
from easydel_widgets.theme import device_color, ink

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH, MOST = 440, 16  # beyond this many tiles down or across, they are listed in lines instead
DIGIT = 7  # its width


class Grid(NamedTuple):
    rows: int
    columns: int
    wrapped: bool


def grid_of(tiling: Tiling) -> Grid:
    rows, columns = math.prod(tiling.grid[:-1]), math.prod(tiling.grid[-1:])
    if max(rows, columns) <= MOST:
        return Grid(rows, columns, False)
    return Grid(-(-len(tiling.tiles) // MOST), MOST, True)


def holders(devices: tuple[int, ...], room: float) -> str:
    """The devices' ids, or as much of them as fits in `room` characters."""
    spellings = ", ".join(map(str, devices)), f"{devices[0]} and {len(devices) - 1} more"
    short = f"{devices[0]}+{len(devices) - 1}" if len(devices) > 1 else ""
    return next((text for text in (*spellings, short) if 0 < len(text) <= room), str(devices[0]))


def draw(tiling: Tiling, picked: int | None = None) -> Html:
    """Each tile names the devices that hold it. With `picked`, the other devices' tiles fade."""
    grid = grid_of(tiling)
    boxes = list(tiling.tiles)
    names = [] if grid.wrapped else [_spans(box[:-1]) for box in boxes[:: grid.columns]]
    left = 8 + DIGIT * max(map(len, names)) if any(names) else 1
    top = 1 if grid.wrapped or not tiling.shape else 18
    wide = (WIDTH - left) / grid.columns
    tall = max(min(176 / grid.rows, 88 if len(tiling.shape) > 1 else 44), 19)
    shapes = [
        charts.label(left - 6, top + (row + 0.5) * tall, name, "end", opacity=0.72) for row, name in enumerate(names)
    ]
    if not grid.wrapped:
        spans = [_spans(box[-1:]) for box in boxes[: grid.columns]]
        every = math.ceil((DIGIT * max(map(len, spans)) + 4) / wide)
        for column in range(0, grid.columns, every):
            shapes.append(charts.label(left + column * wide, 8, spans[column], "start", opacity=0.72))
    for place, (box, devices) in enumerate(tiling.tiles.items()):
        row, column = divmod(place, grid.columns)
        tile = _tile(left + column * wide, top + row * tall, wide - 2, tall - 2, devices, picked)
        tip = tag("title", f"{tiling.index(box)} on {holders(devices, 120)}")
        shapes.append(tag("g", tip, *tile, opacity=None if picked is None or picked in devices else 0.3))
    picture = charts.svg(WIDTH, top + grid.rows * tall, *shapes, title="Tiles by device")
    return join(picture, tag("p", muted(_order(tiling))) if grid.wrapped else None)


def _tile(x: float, y: float, wide: float, tall: float, devices: tuple[int, ...], picked: int | None) -> list[Html]:
    """Copies are badges on a grey tile, since stripes would read as further cuts."""
    order = sorted(devices, key=lambda device: device != picked)
    badge, rest = max(6 + DIGIT * len(str(max(devices))), 16), 6 + DIGIT * len(f"+{len(devices)}")
    fit = len(devices) if badge * len(devices) <= wide - 4 else int((wide - 4 - rest) // badge)
    middle = y + tall / 2

    def named(left: float, width: float, height: float, device: int) -> list[Html]:
        color = device_color(device)
        box = charts.rect(left, middle - height / 2, width, height, color, rx=2)
        return [box, charts.label(left + width / 2, middle, device, fill=ink(color))]

    if len(devices) == 1 or fit < 1:
        return named(x, wide, tall, order[0])
    left = x + (wide - fit * badge - rest * (fit < len(devices))) / 2
    shapes = [charts.rect(x, y, wide, tall, "#808080", rx=2, opacity=0.18)]
    for index, device in enumerate(sorted(order[:fit])):
        shapes += named(left + index * badge + 1, badge - 2, min(tall - 2, 18), device)
    if fit < len(devices):
        shapes.append(charts.label(left + fit * badge + 3, middle, f"+{len(devices) - fit}", "start"))
    return shapes


def _order(tiling: Tiling) -> str:
    return f"{' × '.join(map(str, tiling.grid))} tiles, listed in row-major order."


def _spans(box: Box) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in box)


def plot(tiling: Tiling, axes: "Axes") -> None:
    grid = grid_of(tiling)
    for place, devices in enumerate(tiling.tiles.values()):
        row, column = divmod(place, grid.columns)
        color = device_color(devices[0]) if len(devices) == 1 else "#dddddd"
        axes.broken_barh([(column, 0.98)], (row, 0.96), facecolors=color)
        plate = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}
        text, size = holders(devices, 40 / grid.columns), 9 if grid.columns <= 8 else 5
        axes.text(column + 0.49, row + 0.48, text, ha="center", va="center", fontsize=size, bbox=plate)
    axes.set(xlim=(0, grid.columns), ylim=(grid.rows, 0), xticks=[], yticks=[], frame_on=False)
    if grid.wrapped:
        axes.set_xlabel(_order(tiling))
    else:
        boxes = list(tiling.tiles)
        axes.set_yticks([row + 0.5 for row in range(grid.rows)], [_spans(b[:-1]) for b in boxes[:: grid.columns]])
        spans = [_spans(box[-1:]) for box in boxes[: grid.columns]]
        axes.set_xticks([c + 0.5 for c in range(grid.columns)], spans, rotation=90 if grid.columns > 4 else 0)
