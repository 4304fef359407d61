"""A tensor in a file, not yet read."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors

from easydel.formats.quantized import Format
from easydel.utils import limits
from easydel.utils.dtypes import to_numpy
from easydel.utils.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Any]
    format: Format | None = None  # if it reads as a QuantizedArray

    @classmethod
    def of(cls, array: Any) -> "Stored":
        """An array that is already in memory: torch, NumPy or JAX."""
        return cls(tuple(array.shape), functools.partial(to_numpy, array))


def damaged(path: Path, problem: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged or cut short ({problem}). Copy or download it again; force_download=True does that for "
        "a Hub repository, and `git lfs pull` for a clone."
    )


def open_safetensors(path: Path) -> dict[str, Stored]:
    """The file's tensors. Its header is checked against its length here, before anything is read."""
    try:
        with open(path, "rb") as handle:
            declared = int.from_bytes(handle.read(8), "little")
        if declared > limits.SAFETENSORS_HEADER:
            raise OSError(f"its header declares {declared:,} bytes, over the limit of {limits.SAFETENSORS_HEADER:,}")
        file = safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged(path, error) from None

    def read(key: str) -> np.ndarray:
        try:
            return file.get_tensor(key)
        except (safetensors.SafetensorError, TypeError, AttributeError):
            dtype = file.get_slice(key).get_dtype()
            raise CheckpointError(f"{key} in {path} is stored as {dtype}, which is not supported.") from None

    keys = file.keys()
    return {key: Stored(tuple(file.get_slice(key).get_shape()), functools.partial(read, key)) for key in keys}
