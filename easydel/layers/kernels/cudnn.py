"""cuDNN's flash attention for NVIDIA GPUs, through `jax.nn.dot_product_attention`."""

import functools

import jax
import jax.numpy as jnp

from easydel.layers.kernels.operands import Operands, Scoring, round_up
from easydel.layers.kernels.split import Split


@functools.cache
def available() -> bool:
    """Whether this process has a GPU that can run it. Without one, JAX can't even trace the call."""
    try:
        return all(float(device.compute_capability) >= 8 for device in jax.local_devices(backend="cuda"))
    except RuntimeError:
        return False


def cudnn(operands: Operands, scoring: Scoring, split: Split) -> jax.Array:
    attend = functools.partial(jax.nn.dot_product_attention, scale=scoring.scale, implementation="cudnn")

    def by_rule(operands: Operands) -> tuple[jax.Array, jax.Array]:
        q, k, v = (x.swapaxes(1, 2) for x in operands[:3])
        window = None if operands.mask.window is None else (operands.mask.window - 1, 0)
        return attend(q, k, v, is_causal=operands.mask.causal, local_window_size=window).swapaxes(1, 2), jnp.bool_(True)

    def by_table(operands: Operands) -> tuple[jax.Array, jax.Array]:
        (B, _, T, _), S = operands.q.shape, operands.k.shape[2]
        even = operands.padded(round_up(T, 2), round_up(S, 2))  # the backward pass takes no table of odd length
        q, k, v = (x.swapaxes(1, 2) for x in even[:3])
        allowed = even.mask.expanded()
        sees = allowed.any(-1)
        table = jnp.broadcast_to(allowed | ~sees[..., None], (B, *allowed.shape[1:]))  # no row may be empty
        return attend(q, k, v, mask=table[:, None]).swapaxes(1, 2)[:, :, :T], sees[:, :T]

    return split.run(by_table if needs_table(operands) or split.queries else by_rule, operands)


def needs_table(operands: Operands) -> bool:
    """cuDNN itself knows causality from the first slot, and a window into the past. The rest it reads from a table."""
    mask = operands.mask
    by_token = any(each is not None for each in (mask.keys.real, mask.keys.segments, mask.keys.spans))
    return by_token or mask.shifted or (mask.window is not None and not mask.causal)
