"""How much a model's predictions change with its weights: measured for all at once, estimated for each.

To second order, an error E in one weight adds ½ Σ F·E² to the KL, where F is the diagonal of the Fisher information:
the mean square of the gradient under random pushes on the logits. Rounding errors are nearly independent, so the
rest of the Fisher matrix averages out. F is kept as its row and column sums, which is small and evens out the noise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easydel.quantization.samples import Batch, padding_masks
from easydel.sharding.placement import to_host
from easydel.utils import tree
from easydel.utils.errors import UnsupportedError
from easydel.utils.paths import TreePath

DRAWS = 4  # backward passes, unless the batch has more rows than this

Progress = Callable[[int, int], object]


class Sensitivity(NamedTuple):
    """The KL from an error E is about `rows @ E² @ columns`, with a weight's leading dimensions as its rows."""

    rows: np.ndarray
    columns: np.ndarray


def sensitivities(
    model: Any, paths: Sequence[TreePath], parts: Sequence[Batch], progress: Progress
) -> dict[TreePath, Sensitivity]:
    """From one forward pass over each part of the batch, and a backward pass or a few."""
    values = tree.values(model)
    sums: dict[TreePath, tuple[Any, Any]] = dict.fromkeys(paths, (0.0, 0.0))
    draws, tokens = -(-DRAWS // len(parts)), 0
    for index, part in enumerate(parts):
        logits, pull_back = jax.vjp(functools.partial(_logits_with, model, part), {_key(p): values[p] for p in paths})
        real = _real(part, logits)
        tokens += int(real.sum())
        for draw in range(index * draws, (index + 1) * draws):
            (gradients,) = pull_back(_push(logits, real, draw))
            for path, (rows, columns) in sums.items():
                more = jax.tree.map(to_host, _square_sums(gradients.pop(_key(path))))
                sums[path] = rows + more[0], columns + more[1]
            progress(draw + 1, draws * len(parts))
    if not all(np.isfinite(rows).all() for rows, _ in sums.values()):
        raise ValueError("The model's gradients on this batch are not finite. If it is in float16, use bfloat16.")
    return {
        path: Sensitivity(rows / (2 * tokens * draws), columns / (columns.sum() or 1))
        for path, (rows, columns) in sums.items()
    }


def mean_kl(model: Any, other: Any, parts: Sequence[Batch]) -> float:
    """KL(model ‖ other) in nats, as a mean over the real tokens."""
    total, tokens = 0.0, 0
    for part in parts:
        logits = _logits(model, part)
        real = _real(part, logits)
        total, tokens = total + float(_summed_kl(logits, _logits(other, part), real)), tokens + int(real.sum())
    return total / tokens


def _key(path: TreePath) -> tuple[tuple[bool, Any], ...]:
    """JAX sorts a dict's keys, and a path may have a number where another has a name."""
    return tuple((isinstance(part, int), part) for part in path)


def _logits_with(model: Any, part: Batch, weights: dict[Any, jax.Array]) -> jax.Array:
    return _logits(tree.with_values(model, {tuple(name for _, name in key): w for key, w in weights.items()}), part)


def _logits(model: Any, part: Batch) -> jax.Array:
    logits = getattr(model(**part), "logits", None)
    if logits is None:
        raise UnsupportedError(f"{type(model).__name__} gives no logits, and so has no KL. Leave the batch out.")
    return logits


def _real(part: Batch, logits: jax.Array) -> np.ndarray:
    """Which predictions count. Where a decoder has inputs of its own, the plain mask is the encoder's."""
    masks = () if "decoder_input_ids" in part and "decoder_attention_mask" not in part else padding_masks(part)
    shape = logits.shape[:-1]
    return np.asarray(masks[0]) if masks and masks[0].shape == shape else np.ones(shape, bool)


@jax.jit
def _push(logits: jax.Array, real: jax.Array, seed: int) -> jax.Array:
    """Random vectors whose covariance is the KL's curvature in the logits, diag(p) - ppᵀ."""
    p = jax.nn.softmax(logits.astype(jnp.float32))
    noise = jnp.sqrt(p) * jax.random.rademacher(jax.random.key(seed), p.shape, jnp.float32)
    return jnp.where(real[..., None], noise - p * noise.sum(-1, keepdims=True), 0).astype(logits.dtype)


@jax.jit
def _square_sums(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    squares = gradient.astype(jnp.float32).reshape(-1, gradient.shape[-1]) ** 2
    return squares.sum(1), squares.sum(0)


@jax.jit
def _summed_kl(logits: jax.Array, other: jax.Array, real: jax.Array) -> jax.Array:
    p, q = (jax.nn.log_softmax(each.astype(jnp.float32)) for each in (logits, other))
    return jnp.where(real, (jnp.exp(p) * (p - q)).sum(-1), 0).sum()
