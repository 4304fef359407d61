"""Attention proper: everything between a family's input projections and its output projection."""

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.layers.cache import KeyValues
from easydel.layers.context import Context
from easydel.layers.dropout import Dropout
from easydel.layers.init import Init
from easydel.layers.kernels.dispatch import attend
from easydel.layers.kernels.mask import Mask, Tokens
from easydel.layers.kernels.operands import Operands, Scoring
from easydel.utils.enums import AttentionMechanisms

MECHANISMS = tuple(AttentionMechanisms)  # every one that `Attend` runs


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
        self, q: jax.Array, seen: KeyValues, mask: Mask | jax.Array, context: Context, bias: jax.Array | None = None
    ) -> jax.Array:
        """Attend to given keys and values. An array `mask` broadcasts to [B, T, S], and `bias` is [B or 1, H, T, S]."""
        B, T, H, K = q.shape
        mask = mask if isinstance(mask, Mask) else Mask.of(mask, T, seen.keys.shape[2])
        operands = Operands(context.sharding.queries(q.swapaxes(1, 2)), *seen, mask, bias, self.dropout.key)
        out = attend(operands, Scoring(self.scale, self.softcap, self.precision, self.dropout.rate), context)
        return context.sharding.queries(out).swapaxes(1, 2).reshape(B, T, H * K)

    def _mask(self, T: int, S: int, context: Context) -> Mask:
        start, segments, spans = 0 if context.offset is None else context.offset, context.segment_ids, context.span_ids
        queries = Tokens(jnp.arange(T)[None] + start, None, segments, spans)
        if spans is not None:
            spans = jax.lax.dynamic_update_slice_in_dim(jnp.zeros((len(spans), S), spans.dtype), spans, start, 1)
        keys = Tokens(jnp.arange(S)[None], context.key_mask, segments, spans)
        return Mask(queries, keys, self.causal, self.window, shifted=context.offset is not None)
