"""Convolution along a sequence."""

import jax
from flax import nnx

from easydel.layers.init import FileForm, Init
from easydel.sharding.axes import Dim
from easydel.utils.tree import value_of


class Conv1d(nnx.Module):
    """From [B, T, in] to [B, T / stride, out], over a zero-padded window of odd width.

    The kernel is held as (window, in, out); checkpoints store (out, in, window).
    """

    def __init__(self, inputs: Dim, outputs: Dim, window: int, init: Init, *, stride: int = 1) -> None:
        self.kernel = init.normal(Dim(window), inputs, outputs)
        self.bias = init.constant(0.0, outputs)
        self.stride, self.precision = stride, init.precision

    def file_forms(self) -> dict[str, FileForm]:
        return {"kernel": FileForm("weight", (2, 1, 0))}

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = value_of(self.kernel).astype(x.dtype)
        padding, layout = [(len(kernel) // 2,) * 2], ("NWC", "WIO", "NWC")
        y = jax.lax.conv_general_dilated(
            x, kernel, [self.stride], padding, dimension_numbers=layout, precision=self.precision
        )
        return y + value_of(self.bias).astype(x.dtype)
