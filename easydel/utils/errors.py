"""The library's own warning and error types."""

import inspect
import warnings


class EasyDeLWarning(UserWarning):
    """The call went through, but probably not as its author meant."""


class CheckpointError(OSError, ValueError):
    """A model's files are absent, damaged or do not fit the model.

    It is an `OSError` as transformers raises for files, and a `ValueError` as it raises for their contents.
    """


class UnsupportedError(NotImplementedError, ValueError):
    """An option that would change the result is not built, and so is refused rather than ignored."""


class HostError(RuntimeError):
    """The hosts of one program disagree, or another one has failed."""


def warn(message: str) -> None:
    """Warn at the user's line, however deep in the library we are."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("easydel", "easydel_widgets", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EasyDeLWarning, stacklevel=level)
