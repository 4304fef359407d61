"""Quantized arrays. Both formats store `codes` and `scales`, and a value is its code's level times its scale."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from easydel.utils.enums import EasyDeLQuantizationMethods as Method
from easydel.utils.frozen import static

# Quantiles of a normal distribution, scaled to [-1, 1], with an exact zero (Dettmers et al., 2023: QLoRA).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class Format:
    """int8 has a scale for each output channel; NF4 has one for each `block_size` inputs of a channel."""

    method: Method
    block_size: int | None = None

    def __post_init__(self) -> None:
        method, size = Method(self.method), self.block_size
        if method == Method.NONE:
            raise ValueError("A Format is 'nf4' or '8bit'; None stands for a weight that isn't quantized.")
        if method == Method.NF4 and not (isinstance(size, int | np.integer) and size > 0):
            raise ValueError(f"NF4 needs a block_size of 1 or more, such as 64, not {size!r}.")
        object.__setattr__(self, "method", method)
        object.__setattr__(self, "block_size", int(size or 0) if method == Method.NF4 else None)

    def __str__(self) -> str:
        return f"nf4/{self.block_size}" if self.method == Method.NF4 else "int8"

    def blocks(self, inputs: int) -> tuple[int, int]:
        """How many blocks cover a channel's inputs, and their size. One longer than the channel is cut to fit."""
        size = min(self.block_size or inputs, inputs)
        return -(-inputs // size), size

    def nearest(self, scaled: jax.Array) -> jax.Array:
        """The code nearest to each value that has been divided by its scale."""
        if self.method == Method.A8BIT:
            return jnp.clip(jnp.round(scaled), -127, 127).astype(jnp.int8)
        edges = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
        return functools.reduce(jnp.add, ((scaled > edge).astype(jnp.uint8) for edge in edges))

    def levels(self, codes: jax.Array) -> jax.Array:
        """What each code stands for, before its scale."""
        if self.method == Method.A8BIT:
            return codes.astype(jnp.float32)
        # A tree of selects, one bit at a time: it vectorises and shards, where a table lookup is a slow gather.
        options: list[Any] = list(NF4_LEVELS)
        for bit in (1, 2, 4, 8):
            options = [jnp.where(codes & bit, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)]
        return options[0]

    def scale_for(self, largest: jax.Array) -> jax.Array:
        """The scale of a block whose largest magnitude is this."""
        return largest / 127 if self.method == Method.A8BIT else largest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedArray:
    """A weight of `shape`, quantized along `axis`, its input dimension.

    Both parts have the weight's rank and differ from its shape only along `axis`, so one PartitionSpec splits both.
    There, `scales` (float32) has an entry for each block. int8 `codes` have one for each value. NF4 `codes` (uint8)
    have ceil(block / 2) for each block: its first half in the high nibbles, its second half in the low ones.
    """

    codes: Any
    scales: Any
    format: Format = static()
    shape: tuple[int, ...] = static()
    axis: int = static()

    @property
    def method(self) -> Method:
        return self.format.method

    @property
    def block_size(self) -> int | None:
        return self.format.block_size

    @property
    def dtype(self) -> np.dtype:
        return self.codes.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.codes.size + 4 * self.scales.size

    @property
    def bits_per_weight(self) -> float:
        """With scales and padding counted."""
        return 8 * self.nbytes / self.size

    @property
    def sharding(self) -> Any:
        return self.codes.sharding

    @property
    def units(self) -> tuple[int, ...]:
        """The pieces that each dimension may be cut into: never through an NF4 block."""
        return self.scales.shape if self.method == Method.NF4 else self.shape

    def part_specs(self, spec: PartitionSpec) -> "QuantizedArray":
        """int8's single scale for a channel is copied to every device that holds a part of the channel."""
        whole = self.axis if self.method == Method.A8BIT else None
        scales = PartitionSpec(*(None if index == whole else entry for index, entry in enumerate(spec)))
        return dataclasses.replace(self, codes=spec, scales=scales)

    def transpose(self, axes: Any) -> "QuantizedArray":
        axes = [int(axis) for axis in axes]
        shape = tuple(self.shape[axis] for axis in axes)
        parts = self.codes.transpose(axes), self.scales.transpose(axes)
        return QuantizedArray(*parts, self.format, shape, axes.index(self.axis))

    @property
    def T(self) -> "QuantizedArray":
        return self.transpose(reversed(range(self.ndim)))

    def unpacked_codes(self) -> jax.Array:
        """A code for each value, with `axis` as two: the blocks, and the places in a block."""
        count, size = self.format.blocks(self.shape[self.axis])
        codes = _split(self.codes, self.axis, count)
        if self.method == Method.A8BIT:
            return codes
        return jax.lax.slice_in_dim(jnp.concatenate([codes >> 4, codes & 15], self.axis + 1), 0, size, 1, self.axis + 1)

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        return _dequantize(self, jnp.dtype(dtype))

    def rows(self, ids: jax.Array, dtype: Any) -> jax.Array:
        """Look up rows of a table, dequantizing only those."""
        codes, scales = (part.take(ids, axis=0, mode="clip") for part in (self.codes, self.scales))
        return QuantizedArray(codes, scales, self.format, (*ids.shape, self.shape[1]), ids.ndim).dequantize(dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)


def _split(array: Any, axis: int, count: int) -> Any:
    return array.reshape(*array.shape[:axis], count, -1, *array.shape[axis + 1 :])


def _join(array: Any, axis: int) -> Any:
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def _pad(array: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.pad(array, [(0, size - length if index == axis else 0) for index, length in enumerate(array.shape)])


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(array: QuantizedArray, dtype: np.dtype) -> jax.Array:
    blocks = array.format.levels(array.unpacked_codes()) * jnp.expand_dims(array.scales, array.axis + 1)
    return jax.lax.slice_in_dim(_join(blocks, array.axis), 0, array.shape[array.axis], 1, array.axis).astype(dtype)


@functools.partial(jax.jit, static_argnames=("format", "axis"))
def pack(codes: jax.Array, scales: jax.Array, format: Format, axis: int) -> QuantizedArray:
    """From a code for each value, in the weight's shape, and a scale for each block."""
    shape = codes.shape
    if format.method == Method.NF4:
        count, size = format.blocks(shape[axis])
        blocks = _pad(_split(_pad(codes, axis, count * size), axis, count), axis + 1, size + size % 2)
        high, low = jnp.split(blocks, 2, axis + 1)
        codes = _join(high << 4 | low, axis)
    return QuantizedArray(codes, scales.astype(jnp.float32), format, shape, axis)


@functools.partial(jax.jit, static_argnames=("format", "axis"))
def _round_to_nearest(array: jax.Array, format: Format, axis: int) -> QuantizedArray:
    count, size = format.blocks(array.shape[axis])
    blocks = _split(_pad(array.astype(jnp.float32), axis, count * size), axis, count)
    scales = format.scale_for(jnp.abs(blocks).max(axis + 1, keepdims=True))
    codes = _join(format.nearest(blocks * (1 / jnp.where(scales == 0, 1, scales))), axis)
    return pack(jax.lax.slice_in_dim(codes, 0, array.shape[axis], 1, axis), scales.squeeze(axis + 1), format, axis)


def quantize_array(array: Any, format: Format, axis: int = -2) -> QuantizedArray:
    """Round to the nearest level, along the input dimension `axis`. A bare shape gives the parts' shapes."""
    axis %= len(array.shape)
    if not isinstance(array, jax.ShapeDtypeStruct):
        return _round_to_nearest(array, format, axis)
    count, size = format.blocks(array.shape[axis])

    def part(length: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*array.shape[:axis], length, *array.shape[axis + 1 :]), dtype)

    codes = part(count * -(-size // 2), jnp.uint8) if format.method == Method.NF4 else part(size, jnp.int8)
    return QuantizedArray(codes, part(count, jnp.float32), format, array.shape, axis)


def dense(weight: Any, dtype: Any) -> Any:
    """Any weight, or its bare shape, as a plain array of this dtype."""
    if isinstance(jax.tree.leaves(weight)[0], jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(weight.shape, dtype)
    return weight.dequantize(dtype) if isinstance(weight, QuantizedArray) else weight.astype(dtype)


def product(subscripts: str, x: jax.Array, weight: Any, precision: Any = None) -> jax.Array:
    """`einsum` of activations with a plain or quantized weight, in the activations' dtype."""

    def multiply(x: jax.Array, weight: Any) -> jax.Array:
        return jnp.einsum(subscripts, x, dense(weight, x.dtype), precision=precision)

    # Otherwise the backward pass would keep every layer's dequantized or cast weight: a second copy of the model.
    return multiply(x, weight) if weight.dtype == x.dtype else jax.checkpoint(multiply)(x, weight)
