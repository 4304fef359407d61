"""SpecAugment (Park et al., 2019): in training, random spans of frames and of mel bins are set to zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def random_spans(key: jax.Array, lengths: jax.Array, size: int, share: float, span: int, fewest: int) -> jax.Array:
    """[B, size]: spans over about `share` of each row's length, less their overlap. No two start at one place."""
    rounding, order = jax.random.split(key)
    count = jnp.floor(share * lengths / span + jax.random.uniform(rounding)).clip(fewest).clip(max=size // span)
    fits = jnp.arange(size) <= lengths[:, None] - span
    turn = jnp.where(fits, jax.random.uniform(order, fits.shape), 2).argsort(axis=1).argsort(axis=1)
    begun = jnp.pad((fits & (turn < count[:, None])).cumsum(axis=1), [(0, 0), (span, 0)])
    return begun[:, span:] > begun[:, :-span]


@functools.partial(jax.jit, static_argnames="config")
def spec_augment(features: jax.Array, mask: jax.Array | None, key: jax.Array, config: Any) -> jax.Array:
    """Of features [B, bins, frames]. Spans of time stay within the frames that `mask` counts."""
    B, bins, frames = features.shape
    axes = {"time": (frames, mask, 1), "feature": (bins, None, 2)}
    for (axis, (size, real, across)), own in zip(axes.items(), jax.random.split(key), strict=True):
        share, span, fewest = (getattr(config, f"mask_{axis}_{name}") for name in ("prob", "length", "min_masks"))
        if share > 0:
            if not 1 <= span <= size:
                raise ValueError(f"The config's mask_{axis}_length must be from 1 to {size}, not {span}.")
            lengths = jnp.full(B, size) if real is None else real.sum(axis=1)
            features = jnp.where(
                jnp.expand_dims(random_spans(own, lengths, size, share, span, fewest), across), 0, features
            )
    return features
