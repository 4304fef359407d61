"""An array that lies in a file row after row, of which any box can be read alone."""

import dataclasses
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from easydel.sharding.parts import Box, Unread
from easydel.utils.errors import CheckpointError


def damaged(path: Path, problem: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged or cut short ({problem}). Copy or download it again; force_download=True does that for "
        "a Hub repository, and `git lfs pull` for a clone."
    )


class OpenFile:
    """Open for as long as it is referred to, so that a save which replaces it can't change a load that is under way.

    It is read, not mapped: mapped pages would count as the process's memory until the last tensor is in.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._handle = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._handle.close)

    def read(self, start: int, size: int) -> bytearray:
        content = bytearray(size)
        self.fill(memoryview(content), start)
        return content

    def fill(self, buffer: memoryview, start: int) -> None:
        self._handle.seek(start)
        while len(buffer):  # a single read stops at 2 GB
            if not (count := self._handle.readinto(buffer)):
                raise damaged(self.path, "it ends within a tensor")
            buffer = buffer[count:]


@dataclasses.dataclass(frozen=True)
class FileArray(Unread):
    file: OpenFile
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype  # in the file
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def viewed(self, shape: tuple[int, ...], dtype: Any) -> "FileArray":
        return dataclasses.replace(self, shape=shape, dtype=np.dtype(dtype))

    def then(self, convert: Callable[[np.ndarray], np.ndarray]) -> "FileArray":
        """With a function for each part that is read, which must keep its shape."""
        return dataclasses.replace(self, convert=convert)

    def read(self, box: Box | None = None) -> np.ndarray:
        box = box or tuple((0, size) for size in self.shape)
        values = np.empty([stop - start for start, stop in box], self.dtype)
        if values.size:
            buffer, starts = values.reshape(-1).view(np.uint8).data, self._runs(box)
            length = len(buffer) // len(starts)
            for index, start in enumerate(starts):
                self.file.fill(buffer[index * length : (index + 1) * length], start)
        return self.convert(values)

    def _runs(self, box: Box) -> list[int]:
        """Where each unbroken stretch of the box begins in the file."""
        cut = [axis for axis, size in enumerate(self.shape) if box[axis] != (0, size)]
        starts = np.array([self.start], np.int64)
        for axis in range(cut[-1] + 1 if cut else 0):
            places = np.arange(*box[axis], dtype=np.int64)[: 1 if axis == cut[-1] else None]
            starts = np.add.outer(starts, places * math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize).ravel()
        return starts.tolist()
