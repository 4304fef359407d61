"""A model runs as a few compiled pieces, so that layers of equal structure compile once between them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from easydel.layers.dropout import seeded
from easydel.utils.frozen import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A module flattened once. Passing it to jit costs microseconds, where the module itself takes Python's time."""

    arrays: list[Any]
    structure: Any = static()

    @classmethod
    def of(cls, module: nnx.Module) -> "Packed":
        arrays, structure = jax.tree.flatten(module)
        return cls(arrays, _canonical(structure))

    def unpack(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)


@functools.lru_cache(maxsize=256)
def _canonical(structure: Any) -> Any:
    """One object for all equal structures, which jit's cache then recognises without comparing them."""
    return structure


def piece(fn: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Compile `fn(module, ...)`. The result takes a `Packed` module first, and also a `dropout_key`."""

    def run(packed: Packed, *args: Any, dropout_key: jax.Array | None = None, **kwargs: Any) -> Any:
        return fn(seeded(packed.unpack(), dropout_key), *args, **kwargs)

    run.__name__ = fn.__name__.lstrip("_")  # what profiles and compile logs call it
    return jax.jit(run, **jit_options)
