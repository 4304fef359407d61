"""Attention proper: everything between a family's input projections and its output projection."""

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.layers.cache import KeyValues
from easydel.layers.context import Context
from easydel.layers.dropout import Dropout
from easydel.layers.init import Init
from easydel.utils.enums import AttentionMechanisms
from easydel.utils.errors import UnsupportedError

MECHANISMS = (AttentionMechanisms.AUTO, AttentionMechanisms.VANILLA, AttentionMechanisms.SDPA)


def split_heads(x: jax.Array, head_size: int) -> jax.Array:
    """[B, T, H·K] to [B, T, H, K]."""
    return x.reshape(*x.shape[:-1], -1, head_size)


class Attend(nnx.Module):
    """Grouped-query attention over this call's keys and the cached ones. It has no weights.

    A query sees the last `window` positions, its own included. Scores are squashed into ±`softcap`.
    """

    def __init__(
        self,
        scale: float,
        init: Init,
        *,
        dropout: float = 0.0,
        causal: bool = True,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        self.scale, self.causal, self.window, self.softcap = scale, causal, window, softcap
        self.dropout = Dropout(dropout)
        self.precision = init.precision

    def __call__(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        context: Context,
        cache: KeyValues | None,
        bias: jax.Array | None = None,
    ) -> tuple[jax.Array, KeyValues | None]:
        """From q [B, T, H, K] and k, v [B, T, G, K], give [B, T, H·K] and the layer's new cache."""
        shard = context.sharding
        seen = KeyValues(k.swapaxes(1, 2), v.swapaxes(1, 2))
        if cache is not None:
            seen = cache = jax.tree.map(shard.keys, cache.written(seen, context.offset))
        else:
            seen = jax.tree.map(shard.keys, seen)
            cache = jax.tree.map(shard.keys, seen.padded(context.capacity)) if context.capacity else None
        return self.over(q, seen, self._mask(q.shape[1], seen.keys.shape[2], context), context, bias), cache

    @jax.named_scope("attention")
    def over(
        self, q: jax.Array, seen: KeyValues, mask: jax.Array, context: Context, bias: jax.Array | None = None
    ) -> jax.Array:
        """Attend to given keys and values. `mask` broadcasts to [B, T, S], and `bias` is [B or 1, H, T, S]."""
        B, T, H, K = q.shape
        kernel = self._sdpa if context.mechanism == AttentionMechanisms.SDPA else self._vanilla
        out = kernel(context.sharding.queries(q.swapaxes(1, 2)), seen.keys, seen.values, mask, bias)
        return context.sharding.queries(out).swapaxes(1, 2).reshape(B, T, H * K)

    def _mask(self, T: int, S: int, context: Context) -> jax.Array:
        """Which keys each query may see, [B or 1, T, S]."""
        behind = (jnp.arange(T)[:, None] + (0 if context.offset is None else context.offset) - jnp.arange(S))[None]
        mask = behind >= 0 if self.causal else jnp.ones_like(behind, bool)
        if (spans := context.span_ids) is not None:
            start = 0 if context.offset is None else context.offset
            of_keys = jax.lax.dynamic_update_slice_in_dim(jnp.zeros((len(spans), S), spans.dtype), spans, start, 1)
            mask |= (spans[:, :, None] == of_keys[:, None]) & (of_keys[:, None] > 0)
        if self.window is not None:
            mask &= (behind if self.causal else jnp.abs(behind)) < self.window
        if context.key_mask is not None:
            mask &= context.key_mask[:, None, :]
        if context.segment_ids is not None:
            mask &= context.segment_ids[:, :, None] == context.segment_ids[:, None, :]
        return mask

    def _vanilla(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, bias: jax.Array | None) -> jax.Array:
        B, H, T, K = q.shape
        G, S = k.shape[1:3]
        grouped = q.reshape(B, G, -1, T, K)  # R queries share each key head, which is never repeated
        # The keys come first so that XLA transposes the few queries, and not the cache.
        scores = self.scale * jnp.einsum(
            "BGSK,BGRTK->BGSRT", k, grouped, precision=self.precision, preferred_element_type=jnp.float32
        ).transpose(0, 1, 3, 4, 2)
        if self.softcap is not None:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        if bias is not None:
            scores += bias.reshape(-1, G, H // G, T, S)
        # A finite floor keeps a row of pure padding from turning into NaN.
        scores = jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min)
        weights = self.dropout(jax.nn.softmax(scores, axis=-1)).astype(v.dtype)
        return jnp.einsum("BGRTS,BGSK->BGRTK", weights, v, precision=self.precision).reshape(B, H, T, K)

    def _sdpa(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, bias: jax.Array | None) -> jax.Array:
        if self.dropout.active or self.softcap is not None:
            raise UnsupportedError("attn_mechanism='sdpa' has no attention dropout and no soft cap. Use 'vanilla'.")
        with jax.default_matmul_precision(None if self.precision is None else self.precision.name.lower()):
            q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
            return jax.nn.dot_product_attention(q, k, v, bias, mask[:, None], scale=self.scale).swapaxes(1, 2)
