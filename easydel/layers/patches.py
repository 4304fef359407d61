"""Cutting images into patches, and giving each a vector."""

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.layers.init import FileForm, Init
from easydel.sharding.axes import Dim
from easydel.utils.tree import value_of


def tiled(x: jax.Array, size: int) -> jax.Array:
    """[..., height, width] as [..., rows, size, columns, size]. What is left over at the far edges is dropped."""
    rows, columns = x.shape[-2] // size, x.shape[-1] // size
    return x[..., : rows * size, : columns * size].reshape(*x.shape[:-2], rows, size, columns, size)


class PatchEmbed(nnx.Module):
    """A convolution whose stride is its size, which is one matrix product. The kernel is (size, size, in, out)."""

    def __init__(self, channels: int, size: int, width: Dim, init: Init, *, bias: bool) -> None:
        self.kernel = init.normal(Dim(size), Dim(size), Dim(channels), width)
        self.bias = init.constant(0.0, width) if bias else None
        self.size, self.precision = size, init.precision

    def file_forms(self) -> dict[str, FileForm]:
        return {"kernel": FileForm("weight", (3, 2, 0, 1))}

    def __call__(self, images: jax.Array) -> jax.Array:
        """[B, channels, height, width] to [B, patches, D], row by row."""
        kernel = value_of(self.kernel).astype(images.dtype)
        grid = jnp.einsum("BCYPXQ,PQCD->BYXD", tiled(images, self.size), kernel, precision=self.precision)
        patches = grid.reshape(len(grid), -1, grid.shape[-1])
        return patches if self.bias is None else patches + value_of(self.bias).astype(images.dtype)
