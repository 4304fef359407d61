"""Which part of an array each device holds. Nothing here reads a value."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from easydel.sharding.axes import as_names

Box = tuple[tuple[int, int], ...]  # the start and stop along each dimension


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An array of `shape` in tiles: each distinct box, in row-major order, with the ids of the devices that hold it."""

    shape: tuple[int, ...]
    tiles: dict[Box, tuple[int, ...]]

    @classmethod
    def of_boxes(cls, shape: tuple[int, ...], boxes: Mapping[int, Box]) -> "Tiling":
        ordered = sorted(boxes, key=lambda device: (boxes[device], device))
        return cls(shape, {box: tuple(devices) for box, devices in itertools.groupby(ordered, boxes.__getitem__)})

    @functools.cached_property
    def boxes(self) -> dict[int, Box]:
        """The box of each device."""
        return {device: box for box, devices in self.tiles.items() for device in devices}

    @property
    def grid(self) -> tuple[int, ...]:
        """How many pieces each dimension is in."""
        return tuple(len({box[index] for box in self.tiles}) for index in range(len(self.shape)))

    def index(self, box: Box) -> str:
        """The box as Python would slice it: `[0:72, :]`."""
        spans = (
            ":" if span == (0, size) else f"{span[0]}:{span[1]}" for span, size in zip(box, self.shape, strict=True)
        )
        return f"[{', '.join(spans) or '()'}]"


def planned_tiles(
    shape: tuple[int, ...], spec: PartitionSpec, mesh: Mapping[str, int], device_ids: tuple[int, ...] | None = None
) -> Tiling:
    """The tiles of a spec on a mesh that need not exist. `device_ids` fill the mesh in row-major order."""
    places = np.indices(tuple(mesh.values())).reshape(len(mesh), -1)
    coordinates, count = dict(zip(mesh, places, strict=True)), places.shape[1]
    spans = np.zeros((count, len(shape), 2), int)
    for dimension, (size, entry) in enumerate(zip(shape, (*spec, *[None] * len(shape)), strict=False)):
        piece, pieces = np.zeros(count, int), 1
        for axis in as_names(entry):  # the first axis is the outer cut
            piece, pieces = piece * mesh[axis] + coordinates[axis], pieces * mesh[axis]
        spans[:, dimension] = np.stack([piece, piece + 1], axis=1) * (size // pieces)
    boxes = (tuple((start, stop) for start, stop in box) for box in spans.tolist())
    return Tiling.of_boxes(shape, dict(zip(device_ids or range(count), boxes, strict=True)))


def actual_tiles(shape: tuple[int, ...], sharding: Any) -> Tiling:
    """The tiles of an array that has been placed."""
    boxes = {
        device.id: tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
        for device, index in sharding.devices_indices_map(shape).items()
    }
    return Tiling.of_boxes(shape, boxes)
