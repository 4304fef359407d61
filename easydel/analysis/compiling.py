"""Compiling a job's real step from shapes, for CPU devices. Run as a module, it does so in a process of its own."""

import math
import pickle
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel.analysis.collectives import Collective, read_collectives
from easydel.analysis.job import Job
from easydel.analysis.memory import optimizer_for
from easydel.layers.stack import Stack
from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.devices import simulate_devices
from easydel.training.step import StepOptions, batch_sharding, lower_train_step
from easydel.utils import tree


class Request(NamedTuple):
    model: Any  # shapes alone, already quantized and adapted
    job: Job
    mesh: dict[str, int]
    rows: int


class Compiled(NamedTuple):
    """Bytes are one device's. `input_bytes` is the part of `argument_bytes` that is tokens, masks and counters."""

    collectives: list[Collective]
    argument_bytes: int
    input_bytes: int
    temporary_bytes: int


@no_ambient_mesh()
def compile_step(request: Request) -> Compiled:
    model, job, shape, rows = request
    devices = np.array(jax.local_devices(backend="cpu")[: math.prod(shape.values())])
    model = model.shard_model(mesh=Mesh(devices.reshape(*shape.values()), tuple(shape))).with_compute_dtype(job.dtype)
    lower = _train_step if job.trains else _decode_step if model.can_generate else _forward_pass
    lowered, inputs = lower(model, job, rows)
    compiled = lowered.compile()
    sizes = compiled.memory_analysis()
    small = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(inputs))
    collectives = read_collectives(compiled.as_text(), shape)
    return Compiled(collectives, sizes.argument_size_in_bytes, small, sizes.temp_size_in_bytes)


def _tokens(model: Any, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=batch_sharding(model, shape))


def _train_step(model: Any, job: Job, rows: int) -> tuple[Any, Any]:
    def master(_: Any, value: Any) -> Any:
        return jax.ShapeDtypeStruct(value.shape, jnp.float32, sharding=value.sharding)

    state = tree.map_values(master, model, tree.TRAINED).to_state().init_tx(optimizer_for(job.optim))
    tokens = _tokens(model, job.gradient_accumulation_steps, rows, job.seq_len)
    batch = dict.fromkeys(("input_ids", "attention_mask", "labels"), tokens)
    options = StepOptions(gradient_checkpointing=job.gradient_checkpointing)
    return lower_train_step(state, batch, options), (batch, state.step, state.seed)


def _decode_step(model: Any, job: Job, rows: int) -> tuple[Any, Any]:
    """`generate`'s pieces as one program. The cache is given no layout, so that it gets the model's own."""

    def decode_step(stack: Stack, ids: jax.Array, cache: Any) -> Any:
        hidden, cache, _ = stack.run({"input_ids": ids}, cache)
        return stack.shell.unpack().logits(hidden), cache

    def whole(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(model.mesh, PartitionSpec()))

    stack, ids = Stack.of(model), whole(jax.ShapeDtypeStruct((rows, 1), jnp.int32))
    cache = jax.eval_shape(lambda stack, ids: stack.run({"input_ids": ids}, capacity=job.cache_slots).cache, stack, ids)
    layers = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), cache.layers)
    cache = type(cache)(layers, whole(cache.mask), whole(cache.length))
    step = jax.jit(decode_step, donate_argnums=2, keep_unused=True)
    return step.lower(stack, ids, cache), (ids, cache.mask, cache.length)


def _forward_pass(model: Any, job: Job, rows: int) -> tuple[Any, Any]:
    ids = _tokens(model, rows, job.seq_len)
    return jax.jit(lambda model, ids: model(ids), keep_unused=True).lower(model, ids), ids


if __name__ == "__main__":
    simulate_devices(int(sys.argv[1]))
    # Its own class is `__main__`'s here, which the parent could not unpickle.
    answer = tuple(compile_step(Request(*pickle.load(sys.stdin.buffer))))
    with open(sys.argv[2], "wb") as file:
        pickle.dump(answer, file)
