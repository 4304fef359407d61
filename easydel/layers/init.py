"""Making a layer's parameters, each with its logical axes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.sharding.axes import Dim


class FileForm(NamedTuple):
    """How a checkpoint stores a parameter: under this name, and with its axes in this order."""

    name: str
    axes: tuple[int, ...] | None = None


class ShapesOnly(nnx.Rngs):
    """The `rngs` of a model that is being traced for its shapes, where drawing random numbers only costs time."""


@dataclasses.dataclass(frozen=True)
class Init:
    """What every layer's constructor needs besides its sizes."""

    rngs: nnx.Rngs
    param_dtype: Any = jnp.float32
    precision: Any = None
    std: float = 0.02

    def normal(self, *dims: Dim) -> nnx.Param:
        if isinstance(self.rngs, ShapesOnly):
            return self.constant(0.0, *dims)
        values = self.std * jax.random.normal(self.rngs.params(), [dim.size for dim in dims])
        return nnx.Param(values.astype(self.param_dtype), dims=dims)

    def constant(self, value: float, *dims: Dim) -> nnx.Param:
        return nnx.Param(jnp.full([dim.size for dim in dims], value, self.param_dtype), dims=dims)
