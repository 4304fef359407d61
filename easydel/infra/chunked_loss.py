"""Cross entropy a few positions at a time. Whole, the logits are often the largest array of a train step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from easydel.infra.loss_utils import LossConfig, LossMetrics, cross_entropy
from easydel.layers.pieces import Packed
from easydel.sharding.activations import mesh_of
from easydel.utils.errors import UnsupportedError

LOGITS_PER_DEVICE = 2**25  # in one chunk: 128 MiB of float32
FEWEST_CHUNKS = 8  # a chunk needs several arrays of its size
FEWEST_ROWS = 256  # on a device: each chunk reads the whole head, which fewer rows don't repay


def chunk_count(shape: tuple[int, ...], vocab_size: int, devices: int = 1) -> int:
    """A power of two, so that it divides the usual lengths."""
    rows = math.prod(shape) / devices
    needed = max(rows * vocab_size / LOGITS_PER_DEVICE, min(FEWEST_CHUNKS, rows // FEWEST_ROWS), 2)
    return min(2 ** math.ceil(math.log2(needed)), shape[1])


def chunked_head_loss(
    head: Callable[..., jax.Array],
    shell: Packed,
    hidden: jax.Array,
    targets: jax.Array,
    config: LossConfig,
    vocab_size: int,
    dropout_key: jax.Array | None,
) -> LossMetrics:
    """The loss of a model's logits, which are `head(shell, hidden, dropout_key=)`, in chunks that suit its devices."""
    if config.reduction == "none" or config.problem_type is not None:
        raise UnsupportedError("chunked_loss takes neither reduction='none' nor a problem_type. Use compute_loss.")

    def logits(weights: list[Any], hidden: jax.Array, key: jax.Array | None) -> jax.Array:
        return head(Packed(weights, shell.structure), hidden, dropout_key=key)

    chunks = chunk_count(targets.shape, vocab_size, max(mesh_of(shell).size, 1))
    return chunked_cross_entropy(logits, shell.arrays, hidden, targets, config, chunks, dropout_key)


def chunked_cross_entropy(
    head: Callable[[list[Any], jax.Array, jax.Array | None], jax.Array],
    weights: list[Any],
    hidden: jax.Array,
    targets: jax.Array,
    config: LossConfig,
    chunks: int,
    dropout_key: jax.Array | None = None,
) -> LossMetrics:
    """`cross_entropy` of `head(weights, hidden, key)`. Only `.loss` has a gradient.

    Each chunk's gradient is taken while its logits are at hand, so they are neither kept nor computed twice.
    """
    B, T = targets.shape
    summed = dataclasses.replace(config, reduction="sum")

    def split(x: jax.Array, filler: int) -> jax.Array:
        # A chunk takes every nth position, so that a sequence split over devices stays split.
        x = jnp.pad(x, [(0, 0), (0, -T % chunks), *[(0, 0)] * (x.ndim - 2)], constant_values=filler)
        return jnp.moveaxis(x.reshape(B, -1, chunks, *x.shape[2:]), 2, 0)

    def chunk_sums(weights: list[Any], hidden: jax.Array, rest: Any) -> tuple[jax.Array, Any]:
        targets, key = rest
        part = cross_entropy(head(weights, hidden, key), targets, summed)
        return part.loss, (part.z_loss, part.weight_sum, part.accuracy * part.weight_sum)

    keys = None if dropout_key is None else jax.random.split(dropout_key, chunks)
    rest = split(targets, config.ignore_index), keys
    loss, (z_loss, count, hits) = _sum_over_chunks(chunk_sums, weights, split(hidden, 0), rest)
    divisor = 1 if config.reduction == "sum" else jnp.maximum(count, 1)
    return LossMetrics(loss / divisor, z_loss / divisor, count, hits / jnp.maximum(count, 1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_over_chunks(fn: Callable[..., Any], weights: list[Any], hidden: jax.Array, rest: Any) -> Any:
    return jax.tree.map(lambda parts: parts.sum(0), jax.lax.map(lambda chunk: fn(weights, *chunk), (hidden, rest)))


def _sum_with_tangent(fn: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    (weights, hidden, rest), (weight_tangents, hidden_tangent, _) = primals, tangents
    # A frozen head gets no gradient, and no buffer for one.
    trained = {index: weights[index] for index, dot in enumerate(weight_tangents) if not isinstance(dot, SymbolicZero)}

    def chunk_sums(trained: dict[int, Any], hidden: jax.Array, rest: Any) -> Any:
        return fn([trained.get(index, weight) for index, weight in enumerate(weights)], hidden, rest)

    def add_chunk(total: Any, chunk: Any) -> Any:
        sums, (grads, hidden_grad) = jax.value_and_grad(chunk_sums, (0, 1), has_aux=True)(trained, *chunk)
        return jax.tree.map(jnp.add, total, grads), (sums, hidden_grad)

    zeros = jax.tree.map(lambda weight: jnp.zeros_like(weight, jnp.float32), trained)
    grads, (sums, hidden_grad) = jax.lax.scan(add_chunk, zeros, (hidden, rest))
    pairs = [(grads[index], weight_tangents[index]) for index in trained]
    pairs += [] if isinstance(hidden_tangent, SymbolicZero) else [(hidden_grad, hidden_tangent)]
    tangent = sum((grad.astype(jnp.float32) * dot).sum() for grad, dot in pairs)
    loss, figures = jax.tree.map(lambda parts: parts.sum(0), sums)
    return (loss, figures), (jnp.asarray(tangent, loss.dtype), jax.tree.map(jnp.zeros_like, figures))


_sum_over_chunks.defjvp(_sum_with_tangent, symbolic_zeros=True)
