"""LayerDrop (Fan et al., 2019): dropout of whole layers."""

import jax
import jax.numpy as jnp

from easydel.layers.dropout import Dropout


class LayerDrop(Dropout):
    """Skips its layer for the whole batch. A skipped layer still runs, so that one program serves every draw."""

    def __init__(self, rate: float) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"A layerdrop rate must be from 0 to 1, not {rate!r}.")
        super().__init__(0.0)
        self.rate = rate

    def choose(self, skipped: jax.Array, computed: jax.Array) -> jax.Array:
        return computed if self.key is None else jnp.where(jax.random.bernoulli(self.key, self.rate), skipped, computed)
