"""From the dimensions that a user asks for to a mesh of devices."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from easydel.sharding.axes import DEFAULT_AXIS_DIMS, DEFAULT_AXIS_NAMES
from easydel.sharding.devices import devices_of, own_device
from easydel.utils.text import some

MeshShape = dict[str, int]


def factorings(devices: int, axes: int) -> list[tuple[int, ...]]:
    """Every way to spread `devices` over `axes` axes."""
    if axes == 1:
        return [(devices,)]
    divisors = (size for size in range(1, devices + 1) if devices % size == 0)
    return [(size, *rest) for size in divisors for rest in factorings(devices // size, axes - 1)]


def check_dims(dims: Sequence[int], names: Sequence[str], argument: str = "sharding_axis_dims") -> None:
    """Refuse dimensions that no number of devices could fill."""
    if isinstance(names, str) or not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise ValueError(f"sharding_axis_names={names!r} must be distinct strings, such as {DEFAULT_AXIS_NAMES}.")
    if not isinstance(dims, Sequence) or len(dims) != len(names):
        raise ValueError(f"{argument}={dims!r} must give one size for each of the axes {tuple(names)}.")
    whole = all(isinstance(size, numbers.Integral) and (size > 0 or size == -1) for size in dims)
    if not whole or list(dims).count(-1) > 1:
        raise ValueError(f"{argument}={dims!r} must be positive whole numbers, with at most one -1 for 'the rest'.")


def mesh_shape(dims: Sequence[int], names: Sequence[str] = DEFAULT_AXIS_NAMES, backend: str | None = None) -> MeshShape:
    """The size of each axis. Only a -1 makes this look at the devices, so any mesh can be explained anywhere."""
    check_dims(dims, names)
    if -1 in dims:
        dims = _fit(dims, len(devices_of(backend)))
    return dict(zip(names, map(int, dims), strict=True))


def create_mesh(
    axis_dims: Sequence[int] = DEFAULT_AXIS_DIMS,
    axis_names: Sequence[str] = DEFAULT_AXIS_NAMES,
    dcn_axis_dims: Sequence[int] | None = None,
    backend: str | None = None,
) -> Mesh:
    """A mesh over all of the backend's devices, or over this host's first if every dimension is 1.

    `dcn_axis_dims` is the part of each axis that spans slices or hosts, where links are slow.
    """
    check_dims(axis_dims, axis_names)
    devices = devices_of(backend)
    if set(axis_dims) == {1}:
        devices = [own_device(backend)]
    dims = _fit(axis_dims, len(devices))
    if dcn_axis_dims is None:
        return Mesh(_arrange(dims, devices), tuple(axis_names))
    check_dims(dcn_axis_dims, axis_names, "sharding_dcn_axis_dims")
    return Mesh(_arrange_slices(dims, tuple(dcn_axis_dims), devices), tuple(axis_names))


def _fit(dims: Sequence[int], count: int) -> tuple[int, ...]:
    known = math.prod(size for size in dims if size != -1)
    filled = tuple(count // known if size == -1 else int(size) for size in dims)
    if math.prod(filled) == count:
        return filled
    needs = f"a multiple of {known}" if -1 in dims else str(known)
    nearest = sorted(factorings(count, len(dims)), key=lambda fit: _distance(fit, dims))
    raise ValueError(
        f"The mesh {tuple(dims)} needs {needs} devices, but there are {count}. Meshes that fit: {some(nearest, 8)}. "
        f"To try this one on a CPU, call easydel.simulate_devices({known}) first in a new kernel."
    )


def _distance(fit: Sequence[int], asked: Sequence[int]) -> float:
    return sum(math.log(size / wanted) ** 2 for size, wanted in zip(fit, asked, strict=True) if wanted != -1)


def _arrange(dims: Sequence[int], devices: Sequence[Any]) -> np.ndarray:
    """Put neighbours on the interconnect next to each other in the mesh."""
    return mesh_utils.create_device_mesh(dims, devices, allow_split_physical_axes=True)


def _arrange_slices(dims: tuple[int, ...], dcn: tuple[int, ...], devices: list[Any]) -> np.ndarray:
    slices = _slices(devices)
    known = math.prod(size for size in dcn if size != -1)
    simulated = len(slices) == 1 and devices[0].platform == "cpu"
    count = known if simulated else len(slices)
    filled = tuple(max(count // known, 1) if size == -1 else size for size in dcn)
    if any(size % part for size, part in zip(dims, filled, strict=True)):
        raise ValueError(f"Each of sharding_dcn_axis_dims={dcn} must divide its axis of the mesh {dims}.")
    if math.prod(filled) != count:
        raise ValueError(f"sharding_dcn_axis_dims={dcn} spans {known} slices or hosts, but there are {count}.")
    if simulated:  # runs of consecutive devices stand in for slices
        slices = [list(run) for run in np.array(devices).reshape(count, -1)]
    inner = [size // part for size, part in zip(dims, filled, strict=True)]
    blocks = np.stack([_arrange(inner, members) for members in slices]).reshape(*filled, *inner)
    slice_major = [axis + offset for axis in range(len(dims)) for offset in (0, len(dims))]
    return blocks.transpose(slice_major).reshape(dims)


def _slices(devices: list[Any]) -> list[list[Any]]:
    """Devices grouped by slice, or by host where there is a single slice."""
    several = len({getattr(device, "slice_index", 0) for device in devices}) > 1

    def group(device: Any) -> int:
        return device.slice_index if several else device.process_index

    return [list(members) for _, members in itertools.groupby(sorted(devices, key=group), group)]
