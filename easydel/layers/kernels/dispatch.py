"""Running the chosen path, for whichever device the program is compiled for in the end."""

import functools

import jax

from easydel.layers.context import Context
from easydel.layers.kernels import cudnn, plain, splash
from easydel.layers.kernels.blockwise import blockwise
from easydel.layers.kernels.choice import Call, Need, choose
from easydel.layers.kernels.operands import Operands, Scoring
from easydel.layers.kernels.split import Split
from easydel.utils.enums import AttentionMechanisms as Path
from easydel.utils.errors import UnsupportedError


def attend(operands: Operands, scoring: Scoring, context: Context) -> jax.Array:
    split, ring = (Split.of(operands.q, context.sharding, ring=ring) for ring in (False, True))
    call = _describe(operands, scoring, ring.count(ring.keys))
    if context.mechanism == Path.CUDNN and not cudnn.available():
        raise UnsupportedError(
            "attn_mechanism='cudnn' needs an NVIDIA GPU of compute capability 8.0 or more, and this process has none. "
            "Use 'auto' or 'blockwise'."
        )
    kernels = {
        Path.VANILLA: functools.partial(plain.vanilla, scoring=scoring),
        Path.SDPA: functools.partial(plain.sdpa, scoring=scoring),
        Path.BLOCKWISE: functools.partial(blockwise, scoring=scoring, split=split),
        Path.RING: functools.partial(blockwise, scoring=scoring, split=ring),
        Path.SPLASH: functools.partial(splash.splash, scoring=scoring, split=split),
        Path.CUDNN: functools.partial(cudnn.cudnn, scoring=scoring, split=split),
    }
    path = functools.partial(choose, call=call, mechanism=context.mechanism, platform=context.platform)
    default = kernels[path("cpu")]
    if path("cpu") == Path.SPLASH:
        default = functools.partial(default, interpret=True)
    # Tracing doesn't know the device: the weights may be on a TPU host's CPU, or the TPU may be elsewhere.
    devices = ["tpu", "cuda"] if path("cuda") == Path.CUDNN and cudnn.available() else ["tpu"]
    special = {device: kernels[path(device)] for device in devices if kernels[path(device)] is not default}
    return jax.lax.platform_dependent(operands, default=default, **special) if special else default(operands)


def _describe(operands: Operands, scoring: Scoring, sequence_shards: int) -> Call:
    q, k, _, mask, bias, dropout_key = operands
    needs = {
        Need.DROPOUT: dropout_key is not None,
        Need.SOFTCAP: scoring.softcap is not None,
        Need.BIAS: bias is not None,
        Need.SPANS: mask.keys.spans is not None,
        Need.TABLE: mask.table is not None,
        Need.SHIFT: mask.shifted,
        Need.PRECISION: q.dtype == "float32" and scoring.precision not in (None, jax.lax.Precision.DEFAULT),
        Need.CHECKED_MAP: bool(_varying(q)),
        Need.TOKEN_MASK: cudnn.needs_table(operands),
    }
    asked = frozenset(need for need, wanted in needs.items() if wanted)
    return Call(q.shape[2], k.shape[2], q.shape[3], q.dtype.name, sequence_shards, asked)


def _varying(x: jax.Array) -> frozenset[str]:
    """The axes of the caller's shard_map over which JAX tracks that `x` varies."""
    kind = jax.typeof(x)
    return kind.mat.varying if hasattr(kind, "mat") else kind.vma
