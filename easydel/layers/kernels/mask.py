"""Which keys each query may see, held as a few numbers for each token so that a kernel can expand one tile of it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from easydel.utils.frozen import static


class Tokens(NamedTuple):
    """The queries or the keys. Each array is [B or 1, length]."""

    slots: jax.Array
    real: jax.Array | None = None  # of keys: False for padding
    segments: jax.Array | None = None  # tokens attend only within their document
    spans: jax.Array | None = None  # tokens with the same id above 0 also see each other's future

    @property
    def length(self) -> int:
        return self.slots.shape[1]

    def part(self, start: jax.Array | int, size: int) -> "Tokens":
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), self)

    def padded(self, length: int) -> "Tokens":
        """With tokens added at the end, which no query sees."""
        if length == self.length:
            return self
        real = jnp.ones_like(self.slots, bool) if self.real is None else self.real
        longer = jax.tree.map(lambda x: pad(x, 1, length), self._replace(real=real))
        return longer._replace(slots=self.slots[:, :1] + jnp.arange(length))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    queries: Tokens
    keys: Tokens
    causal: bool = static(default=False)
    window: int | None = static(default=None)  # a query sees this many positions, its own included
    shifted: bool = static(default=False)  # the queries continue from a cache, so their slots are not known yet
    table: jax.Array | None = None  # [B or 1, T, S]: a pattern that the rest can't express

    @classmethod
    def of(cls, allowed: jax.Array, T: int, S: int) -> "Mask":
        """From booleans that broadcast to [B, T, S]."""
        queries, keys = Tokens(jnp.arange(T)[None]), Tokens(jnp.arange(S)[None])
        if allowed.shape[1] > 1:
            return cls(queries, keys, table=allowed)
        return cls(queries, keys._replace(real=jnp.broadcast_to(allowed[:, 0], (len(allowed), S))))

    def between(self, queries: Tokens, keys: Tokens) -> "Mask":
        return dataclasses.replace(self, queries=queries, keys=keys)

    def expanded(self) -> jax.Array:
        """[B or 1, T, S]."""
        queries, keys = self.queries, self.keys
        behind = queries.slots[:, :, None] - keys.slots[:, None]
        allowed = behind >= 0 if self.causal else jnp.ones_like(behind, bool)
        if queries.spans is not None and keys.spans is not None:
            allowed |= (queries.spans[:, :, None] == keys.spans[:, None]) & (keys.spans[:, None] > 0)
        if self.window is not None:
            allowed &= (behind if self.causal else jnp.abs(behind)) < self.window
        if keys.real is not None:
            allowed &= keys.real[:, None]
        if queries.segments is not None and keys.segments is not None:
            allowed &= queries.segments[:, :, None] == keys.segments[:, None]
        return allowed if self.table is None else allowed & self.table


def pad(x: jax.Array, axis: int, length: int) -> jax.Array:
    """With zeros at the end of one axis."""
    if x.shape[axis] == length:
        return x
    return jnp.pad(x, [(0, length - size if index == axis else 0) for index, size in enumerate(x.shape)])
