"""Error-compensated rounding of one kernel (Frantar et al., 2022: GPTQ; in the form of Chee et al., 2023: QuIP).

With G = XᵀX for a layer's inputs X, a rounding error E changes its outputs by ‖XE‖² = ‖RᵀE‖², where G = RRᵀ and R is
upper triangular. Row k of RᵀE depends on the rows of E up to k, so each row is rounded to cancel those before it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from easydel.formats.quantized import Format, QuantizedArray, pack

DAMPING = 0.01  # of the mean input energy: keeps the result near the weight where the batch says little
SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)  # a smaller scale clips a block's largest weight, and rounds the rest finer
PANEL = 32  # rows rounded between two large matrix products

_dot = functools.partial(jnp.matmul, precision="highest")


class Feedback(NamedTuple):
    """What rounding needs to know of a layer's inputs. Layers that read the same input share one."""

    energy: jax.Array  # [I]
    order: jax.Array  # [I], the strongest input first, while most others are left to make up for it
    shares: jax.Array  # [I, I] in that order: how much of row j's error row k takes over, for j < k


@jax.jit
def feedback_of(gram: jax.Array) -> Feedback:
    mean = jnp.diagonal(gram).mean()
    gram = gram / jnp.where(mean > 0, mean, 1) + DAMPING * jnp.eye(len(gram))
    energy = jnp.diagonal(gram)
    order = jnp.argsort(-energy)
    backwards = order[::-1]
    upper = jnp.linalg.cholesky(gram[backwards][:, backwards])[::-1, ::-1]
    return Feedback(energy, order, jnp.triu(upper / jnp.diagonal(upper), 1))


@functools.partial(jax.jit, static_argnames="format")
def round_with_feedback(kernel: jax.Array, feedback: Feedback, format: Format) -> QuantizedArray:
    """Quantize an (in, out) kernel. Scales are fixed first, so the order of rounding leaves no trace in the format."""
    kernel = kernel.astype(jnp.float32)
    inputs, outputs = kernel.shape
    scales = _best_scales(kernel, feedback.energy, format)
    spare = -inputs % PANEL

    def panels(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, [(0, spare), (0, 0)]).reshape(-1, PANEL, rows.shape[1])

    def round_panel(errors: jax.Array, panel: Any) -> tuple[jax.Array, jax.Array]:
        start, weights, steps, taken = panel

        def round_row(recent: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
            index, weight, step, target, share = row
            codes, value = _rounded(target + _dot(share, recent), step, format)
            return recent.at[index].set(weight - value), codes

        within = jax.lax.dynamic_slice_in_dim(taken, start, PANEL, axis=1)
        rows = jnp.arange(PANEL), weights, steps, weights + _dot(taken, errors), within
        recent, codes = jax.lax.scan(round_row, jnp.zeros_like(weights), rows)
        return jax.lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), codes

    order, taken = feedback.order, jnp.pad(feedback.shares.T, [(0, 0), (0, spare)])
    steps = scales[order // format.blocks(inputs)[1]]
    work = jnp.arange(0, inputs, PANEL), panels(kernel[order]), panels(steps), panels(taken)
    _, codes = jax.lax.scan(round_panel, jnp.zeros((inputs + spare, outputs)), work)
    return pack(codes.reshape(-1, outputs)[jnp.argsort(order)], scales, format, 0)


def _rounded(values: jax.Array, scales: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    codes = format.nearest(values / jnp.where(scales == 0, 1, scales))
    return codes, format.levels(codes) * scales


def _best_scales(kernel: jax.Array, energy: jax.Array, format: Format) -> jax.Array:
    """For each block, the scale at which plain rounding errs least, counting each input by its energy."""
    count, size = format.blocks(len(kernel))
    spare = count * size - len(kernel)
    blocks = jnp.pad(kernel, [(0, spare), (0, 0)]).reshape(count, size, -1)
    energy = jnp.pad(energy, (0, spare)).reshape(count, 1, size)
    widest, shrinks = format.scale_for(jnp.abs(blocks).max(1, keepdims=True)), jnp.array(SHRINKS)
    errors = jax.lax.map(lambda by: _dot(energy, (blocks - _rounded(blocks, widest * by, format)[1]) ** 2), shrinks)
    return (widest * shrinks[errors.argmin(0)]).squeeze(1)
