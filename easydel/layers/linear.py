"""Linear layers and embedding tables."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.layers.init import FileForm, Init
from easydel.sharding.axes import Dim
from easydel.utils.tree import value_of


class Linear(nnx.Module):
    """`x @ kernel + bias`, with the kernel held as (in, out).

    Checkpoints store (out, in), except for GPT-2's Conv1D: `fan_in_fan_out` marks that, under PEFT's name for it.
    """

    def __init__(self, inputs: Dim, outputs: Dim, init: Init, *, bias: bool, fan_in_fan_out: bool = False) -> None:
        self.kernel: nnx.Variable = init.normal(inputs, outputs)
        self.bias: nnx.Variable | None = init.constant(0.0, outputs) if bias else None
        self.precision = init.precision
        self.fan_in_fan_out = fan_in_fan_out

    def file_forms(self) -> dict[str, FileForm]:
        return {"kernel": FileForm("weight", None if self.fan_in_fan_out else (1, 0))}

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.matmul(x, value_of(self.kernel).astype(x.dtype), precision=self.precision)
        return y if self.bias is None else y + value_of(self.bias).astype(x.dtype)


class Embed(nnx.Module):
    """A table of vectors. It also serves as a tied output head, through `attend`."""

    def __init__(self, rows: Dim, width: Dim, init: Init) -> None:
        self.embedding: nnx.Variable = init.normal(rows, width)
        self.precision = init.precision

    def file_forms(self) -> dict[str, FileForm]:
        return {"embedding": FileForm("weight")}

    def __call__(self, ids: jax.Array, dtype: Any) -> jax.Array:
        table = value_of(self.embedding)
        rows = table.take(ids, axis=0, mode="clip").astype(dtype)
        # Compiled code can't raise, and JAX would clamp a bad id to a good row in silence.
        return jnp.where(((ids >= 0) & (ids < table.shape[0]))[..., None], rows, jnp.nan)

    def attend(self, x: jax.Array) -> jax.Array:
        return jnp.einsum("...D,VD->...V", x, value_of(self.embedding).astype(x.dtype), precision=self.precision)
