"""What a call tells every block, besides its hidden states."""

import dataclasses

import jax

from easydel.layers.rotary import Rope, rotate
from easydel.sharding.activations import ActivationSharding
from easydel.utils.enums import AttentionMechanisms, EasyDeLPlatforms
from easydel.utils.frozen import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """Masks stay in this compact form; each attention kernel expands what it needs."""

    sharding: ActivationSharding = static()
    mechanism: AttentionMechanisms = static(default=AttentionMechanisms.AUTO)
    key_mask: jax.Array | None = None  # [B, S]: False for padding
    segment_ids: jax.Array | None = None  # [B, T]: tokens attend only within their document
    offset: jax.Array | None = None  # the cache slot of the first token, when the call continues from a cache
    capacity: int = static(default=0)  # when the call starts a cache, its length
    ropes: tuple[Rope, ...] = static(default=())
    angles: tuple[tuple[jax.Array, jax.Array], ...] = ()  # of each rope, computed once for all layers
    span_ids: jax.Array | None = None  # [B, T]: tokens with the same id above 0 also see each other's future
    bias: jax.Array | None = None  # [1, H, T, S]: added to every layer's self-attention scores
    memory: tuple[jax.Array, jax.Array] | None = None  # an encoder's output [B, S, D], and its mask [B, S]
    platform: EasyDeLPlatforms | None = static(default=None)
    reports: bool = static(default=False)  # whether a block with experts gives a `Report` in the place of its cache

    def rotate(self, x: jax.Array, rope: Rope) -> jax.Array:
        return rotate(x, *self.angles[self.ropes.index(rope)])
