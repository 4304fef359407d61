"""The matplotlib side of a view."""

import io

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that pyplot does not hold, so that it is freed like any object and shows once in a notebook."""

    description = ""  # for readers and tests that can't see the picture

    def __repr__(self) -> str:
        return self.description or super().__repr__()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new_figure() -> NotebookFigure:
    figure = NotebookFigure(figsize=(10, 4.5), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def plain(text: object) -> str:
    """Text that matplotlib won't read as a formula."""
    return str(text).replace("$", r"\$")
