"""The tiles of a few arrays, side by side."""

from typing import Any

from easydel.analysis.sharding_report import inspect_sharding
from easydel.sharding.rules import format_spec
from easydel.utils.text import format_bytes, format_shape
from easydel_widgets import tile_drawing
from easydel_widgets.figures import NotebookFigure, new_figure, plain

MOST_ACROSS = 4


def tile_figure(**arrays: Any) -> NotebookFigure:
    """Which devices hold each part of these arrays. It reads no values, and its `repr` has the same numbers."""
    if not arrays:
        raise ValueError("Name the arrays to draw, as in tile_figure(A=a, B=b).")
    across, down = min(len(arrays), MOST_ACROSS), -(-len(arrays) // MOST_ACROSS)
    figure, lines = new_figure(), []
    figure.set_size_inches(4.5 if across == 1 else min(3.3 * across, 11), 2.9 * down)
    for index, (name, array) in enumerate(arrays.items(), 1):
        report = inspect_sharding(array) if hasattr(array, "shape") else None
        tiling = None if report is None else report.actual_tiles(report.table.path[0])
        if report is None or tiling is None:
            raise ValueError(f"{name} is a {type(array).__name__} on no device. Place an array with jax.device_put.")
        row = report.table.iloc[0]
        layout = f"{name}: {format_spec(row.spec)}"
        size = f"{format_shape(row.shard_shape)} a device, {format_bytes(row.bytes_per_device)}"
        axes = figure.add_subplot(down, across, index)
        axes.set_title(plain(f"{layout}\n{size}"), fontsize=10)
        axes.tick_params(labelsize=8, length=0)
        tile_drawing.plot(tiling, axes)
        lines.append(f"{layout}, {size}")
    figure.description = "\n".join(lines)
    return figure
