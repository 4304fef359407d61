"""The Trainer's compiled steps. They are plain functions, and compile from shapes as well as from arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from easydel.infra.base_state import EasyDeLState
from easydel.infra.loss_utils import LossConfig
from easydel.layers.rolled import rolling
from easydel.sharding.activations import fitting_spec, no_ambient_mesh
from easydel.sharding.devices import platform_of
from easydel.utils import tree

Batch = Mapping[str, Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StepOptions:
    """`dtype` and `gradient_checkpointing` override the model's own for the step alone.

    With `scan_layers`, equal blocks are the turns of a loop. None leaves it to `lower_train_step`: on TPUs they are.
    """

    max_grad_norm: float | None = 1.0
    label_smoothing: float = 0.0
    dtype: str | None = None
    gradient_checkpointing: bool | str | None = None
    scan_layers: bool | None = None


class StepMetrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array  # before clipping


def summed_loss(model: Any, batch: Batch, options: StepOptions, dropout_key: jax.Array | None = None) -> Any:
    """`LossMetrics` with the sum over tokens or examples, so that batches of unequal weight add up rightly."""
    if options.dtype:
        model = model.with_compute_dtype(options.dtype)
    if options.gradient_checkpointing is not None:
        model = model.with_config(gradient_checkpointing=options.gradient_checkpointing)
    config = LossConfig(label_smoothing=options.label_smoothing, reduction="sum")
    if hasattr(model, "chunked_loss"):
        return model.chunked_loss(**batch, loss_config=config, dropout_key=dropout_key)
    inputs = {name: array for name, array in batch.items() if name != "example_mask"}
    counted = {"example_mask": batch.get("example_mask")}
    return model.compute_loss(**inputs, loss_config=config, loss_kwargs=counted, dropout_key=dropout_key)[1]


def train_step(state: EasyDeLState, batch: Batch, options: StepOptions) -> tuple[EasyDeLState, StepMetrics]:
    """One update from arrays of [microbatches, B, T]. If the loss or gradient isn't finite, the state is unchanged."""

    def loss_of(params: Any, microbatch: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        with rolling(bool(options.scan_layers)):
            metrics = summed_loss(state.merge(params), microbatch, options, key)
        return metrics.loss, metrics.weight_sum

    def accumulate(total: Any, inputs: Any) -> tuple[Any, Any]:
        sums, grads = jax.value_and_grad(loss_of, has_aux=True)(state.graphstate, *inputs)
        return state.like_parameters(jax.tree.map(jnp.add, total, grads)), sums

    keys = jax.random.split(state.dropout_key, len(jax.tree.leaves(batch)[0]))
    grads, (losses, counts) = jax.lax.scan(accumulate, optax.tree.zeros_like(state.graphstate), (batch, keys))
    count = jnp.maximum(counts.sum(), 1)
    loss, norm = losses.sum() / count, optax.tree.norm(grads) / count
    clip = jnp.minimum(1, options.max_grad_norm / (norm + 1e-6)) if options.max_grad_norm else 1
    updated = state.apply_gradients(grads=optax.tree.scale(clip / count, grads), value=loss)

    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    kept = jax.tree.map(lambda new, old: new if new is old else jnp.where(finite, new, old), updated, state)
    return kept, StepMetrics(loss, norm)


@no_ambient_mesh()
def lower_train_step(state: EasyDeLState, batch: Batch, options: StepOptions) -> jax.stages.Lowered:
    """The Trainer's step, ready to `.compile()`. The state and batch may be shapes alone.

    Call the result as `step(state.replace(graphother=None), state.graphother, batch)`. The first argument is donated
    and comes back updated; the frozen weights stay apart so that they are never copied.
    """
    sharding = tree.sharding_of(state.graphstate)
    on_tpu = (jax.default_backend() if sharding is None else platform_of(sharding)) == "tpu"
    if options.scan_layers is None:
        options = dataclasses.replace(options, scan_layers=on_tpu)

    def step(trained: EasyDeLState, frozen: Any, batch: Batch) -> tuple[EasyDeLState, StepMetrics]:
        updated, metrics = train_step(trained.replace(graphother=frozen), batch, options)
        return updated.replace(graphother=None), metrics

    step.__name__ = "train_step"
    trained = state.replace(graphother=None)
    compiled = jax.jit(step, donate_argnums=0, out_shardings=(trained.shardings, None))
    return compiled.lower(trained, state.graphother, batch)


@jax.jit
def eval_step(model: Any, batch: Batch, options: StepOptions) -> jax.Array:
    """From arrays of [B, T]: the summed loss, the tokens that count, and how many were predicted."""
    metrics = summed_loss(model, batch, options)
    hits = jnp.nan if metrics.accuracy is None else metrics.accuracy * metrics.weight_sum
    return jnp.stack([metrics.loss, metrics.weight_sum, hits])


def batch_sharding(model: Any, shape: tuple[int, ...], batch_dim: int = -2) -> Any:
    """Where an array of [..., B, T] goes: split as the model splits its activations. Any other is split by rows."""
    sharding, axes = tree.sharding_of(model), model.config.partition_axis
    if not isinstance(sharding, NamedSharding):
        return sharding
    wishes: list[Any] = [None] * len(shape)
    wishes[batch_dim] = axes.batch_axis
    if len(shape[batch_dim:]) == 2:
        wishes[-1] = axes.sequence_axis
    return NamedSharding(sharding.mesh, fitting_spec(shape, wishes, sharding.mesh.shape))
