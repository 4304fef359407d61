"""Filling a host's devices from an array of which it reads no more than they hold."""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

Box = tuple[tuple[int, int], ...]  # (start, stop) along each dimension


class Unread(abc.ABC):
    """An array that is read a box at a time."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def read(self, box: Box | None = None) -> np.ndarray:
        """This part, or else the whole."""

    def transpose(self, axes: Any) -> "Unread":
        return _Transposed(self, tuple(map(int, axes)))


class _Transposed(Unread):
    def __init__(self, array: Unread, axes: tuple[int, ...]) -> None:
        self.array, self.axes, self.shape = array, axes, tuple(array.shape[axis] for axis in axes)

    def read(self, box: Box | None = None) -> np.ndarray:
        return self.array.read(box and tuple(box[axis] for axis in np.argsort(self.axes))).transpose(self.axes)


@dataclasses.dataclass(frozen=True)
class Whole(Unread):
    """A small array that can only be made in one piece."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]

    def read(self, box: Box | None = None) -> np.ndarray:
        return self.make()[tuple(slice(*span) for span in box or ())]


def place_parts(array: Unread, sharding: Sharding) -> jax.Array:
    """Each value is read once, however many of this host's devices hold it."""
    indices = sharding.addressable_devices_indices_map(array.shape)
    boxes = {
        device: tuple(part.indices(size)[:2] for part, size in zip(index or (), array.shape, strict=True))
        for device, index in indices.items()
    }
    shards = {}
    for outer in _merged(set(boxes.values())):
        values = array.read(outer)
        for device, box in boxes.items():
            if all(low <= start and stop <= high for (start, stop), (low, high) in zip(box, outer, strict=True)):
                within = tuple(
                    slice(start - low, stop - low) for (start, stop), (low, _) in zip(box, outer, strict=True)
                )
                shards[device] = jax.device_put(values[within], device)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [shards[device] for device in boxes])


def _merged(boxes: Collection[Box]) -> Collection[Box]:
    """One box if these fill it, since a wide box takes no more reads than a narrow one."""
    around = tuple((min(spans)[0], max(spans)[1]) for spans in zip(*boxes, strict=True))
    return [around] if _volume(around) == sum(map(_volume, boxes)) else sorted(boxes)


def _volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)
