"""What one device holds during a step."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from easydel.analysis.anatomy import Anatomy, Placed
from easydel.analysis.blueprint import Blueprint
from easydel.analysis.job import Job
from easydel.analysis.splits import Splits
from easydel.checkpoints.state_arrays import named_leaves
from easydel.infra.chunked_loss import chunk_count
from easydel.infra.optimizer_layout import owner, shardings_like
from easydel.sharding.axes import mesh_axes
from easydel.sharding.resolver import shard_shape
from easydel.training.arguments import TrainingArguments
from easydel.training.optimizer import make_optimizer
from easydel.utils import tree
from easydel.utils.enums import EasyDeLGradientCheckPointers
from easydel.utils.paths import TreePath, nest


class Memory(NamedTuple):
    """Bytes on one device. `copy` is the float32 copy of the trainable weights in which the Trainer works."""

    weights: int
    copy: int
    gradients: int
    optimizer: int
    cache: int
    activations: int
    logits: int

    @property
    def total(self) -> int:
        return sum(self)


ESTIMATED = ("activations", "logits")  # every other part is exact


class MemoryModel:
    """A job's memory on any mesh."""

    def __init__(self, blueprint: Blueprint, job: Job) -> None:
        self.job, self.anatomy = job, blueprint.anatomy(job)
        self.cache_row = blueprint.cache_row(job)
        # The largest pass: a microbatch, the prompt, or the whole text where there is no cache.
        self.length = job.prompt_len if self.cache_row else job.seq_len
        self._states = self.anatomy.states

    def data_parallel(self, mesh: Mapping[str, int]) -> int:
        """How many devices the Trainer's `per_device_train_batch_size` is multiplied by."""
        axes = mesh_axes(self.anatomy.config.partition_axis.batch_axis, tuple(mesh), "partition_axis")
        return math.prod(mesh[axis] for axis in axes)

    def splits(self, mesh: Mapping[str, int], length: int | None = None) -> Splits:
        rows = self.job.micro_batch
        rows += -rows % self.data_parallel(mesh) if self.job.trains else 0
        return Splits(self.anatomy.config, mesh, rows, length or self.length, self.anatomy.width)

    def on(self, splits: Splits) -> Memory:
        activations = int(_activations(self.anatomy, self.job, splits))
        return Memory(*self.state(splits.mesh), self.cache_bytes(splits), activations, self._logits(splits))

    def state(self, mesh: Mapping[str, int]) -> tuple[int, int, int, int]:
        """The parts that no batch changes: weights, their copy, gradients and optimizer state."""
        key = self.anatomy.layout_key(mesh), self.job.trains, self.job.optim, self.job.donate
        if key not in self._states:
            placed, job = self.anatomy.on(mesh), self.job
            trained = [part for part in placed if part.tensor.trains and job.trains]
            copied = [part for part in trained if not job.donate or part.tensor.value.dtype != jnp.float32]
            copy, gradients = (sum(4 * p.elements * p.tensor.count for p in parts) for parts in (copied, trained))
            weights = sum(part.bytes * part.tensor.count for part in placed)
            self._states[key] = weights, copy, gradients, _optimizer(job.optim, trained, mesh) if job.trains else 0
        return self._states[key]

    def cache_bytes(self, splits: Splits) -> int:
        total = 0
        for array, count in self.cache_row:
            kind = "keys" if array.ndim == 4 else "hidden"  # a recurrent layer keeps a few vectors
            elements = splits.size(kind, self.job.batch_size, *array.shape[1:])
            total += elements * count * jnp.dtype(self.job.cache_dtype or array.dtype).itemsize
        return total

    def _logits(self, splits: Splits) -> int:
        """In the compute dtype, in float32, and once more for their gradient or for sampling."""
        job, vocab = self.job, self.anatomy.vocab_size
        if not vocab:
            return 0
        positions = 1 if self.cache_row else job.seq_len
        if job.trains:
            positions = -(-positions // chunk_count((splits.rows, positions), vocab, math.prod(splits.mesh.values())))
        return splits.size("logits", splits.rows, positions, vocab) * (job.itemsize + 8)


def _optimizer(optim: str, trained: list[Placed], mesh: Mapping[str, int]) -> int:
    total = 0
    for index, path, leaf in _optimizer_state(optim, tuple(part.tensor.value.shape for part in trained)):
        if index is None:
            total += tree.nbytes(leaf)
            continue
        part = trained[index]
        same = leaf.shape == part.tensor.value.shape
        elements = part.elements if same else _factored(path, leaf, part, mesh) if leaf.size > 1 else 1
        total += part.tensor.count * elements * leaf.dtype.itemsize
    return total


@functools.lru_cache(maxsize=32)
def _optimizer_state(optim: str, shapes: tuple[tuple[int, ...], ...]) -> list[tuple[int | None, TreePath, Any]]:
    """Each array of the Trainer's optimizer for parameters of these shapes, and whose it is. Counters are no one's."""
    params = {f"tensor{index}": jax.ShapeDtypeStruct(shape, jnp.float32) for index, shape in enumerate(shapes)}
    owners: dict[Any, int] = {(name,): index for index, name in enumerate(params)}
    state = jax.eval_shape(optimizer_for(optim).init, params)
    return [(owners.get(owner(path, owners)), path, leaf) for path, leaf in named_leaves(state).items()]


def optimizer_for(optim: Any) -> Any:
    return make_optimizer(TrainingArguments(optim=optim), max_steps=1)[0]


def _factored(path: TreePath, leaf: Any, part: Placed, mesh: Mapping[str, int]) -> int:
    """One device's elements of a moment that lacks an axis of its parameter."""
    sharding = NamedSharding(AbstractMesh(tuple(mesh.values()), tuple(mesh)), part.spec)
    param = jax.ShapeDtypeStruct(part.tensor.value.shape, jnp.float32, sharding=sharding)
    split: Any = shardings_like(nest({tuple(map(str, path)): leaf}), {path[-1]: param})[0]
    return math.prod(shard_shape(leaf.shape, split.spec, mesh))


def _activations(anatomy: Anatomy, job: Job, splits: Splits) -> float:
    """What the backward pass is waiting for, and the working space of the branch (attention, MLP) in hand."""
    rows, length, layers, size = splits.rows, splits.length, anatomy.layers, job.itemsize
    # Elements in all blocks together: of each branch, of matrix products alone, and of attention scores.
    branches: dict[str, float] = collections.defaultdict(float)
    products = scores = 0.0
    for part in anatomy.on(splits.mesh):
        tensor = part.tensor
        if tensor.is_kernel and tensor.in_block:
            seen = splits.tokens * tensor.count * tensor.active_share
            inputs, outputs = (tensor.dims[i].size / splits.ways(splits.beside_tokens(part.axes[i])) for i in (-2, -1))
            products += seen * outputs
            branches[tensor.branch] += seen * outputs
            if tensor.dims[-1].axis == "embed":  # a branch's last kernel: its input, and the norm before the branch
                branches[tensor.branch] += seen * (inputs + anatomy.width)

    working = {name: elements * size for name, elements in branches.items()}
    for layer in anatomy.attention:
        queries = splits.size("queries", rows, layer.heads, length, layer.head_size) // layer.head_size
        scores += queries * length * layer.count
        working[layer.branch] += queries * length * layer.count * (8 + size)  # float32 before and after the softmax

    hidden = splits.size("hidden", rows, length, anatomy.width) * size
    in_hand = hidden + max(working.values(), default=0) / layers + _working_weights(anatomy, job, splits)
    if not job.trains:
        return in_hand
    saved = sum(branches.values()) * size + scores * (4 + (size if size < 4 else 0))
    if job.recomputes:
        return in_hand + hidden * layers + saved / layers
    if job.gradient_checkpointing == EasyDeLGradientCheckPointers.CHECKPOINT_DOTS:
        return in_hand + min(hidden * layers + products * size + scores * 4 + saved / layers, saved)
    return in_hand + saved


def _working_weights(anatomy: Anatomy, job: Job, splits: Splits) -> float:
    """Copies of weights that are cast, dequantized or gathered for use, and their gradients before they are split."""
    blocks, head, dtype = 0.0, 0.0, jnp.dtype(job.dtype)
    for part in anatomy.on(splits.mesh):
        tensor = part.tensor
        if tensor.is_kernel or tensor.is_tied_head:
            used, learns = tensor.size // splits.ways(splits.beside_tokens(part.all_axes)), job.trains and tensor.trains
            copied = used != part.elements or dtype != (np.float32 if learns else tensor.value.dtype)
            size = used * (dtype.itemsize + 4.0 * learns) if copied else 0.0
            size *= tensor.active_share  # experts are copied in turn, never all at once
            blocks, head = (blocks + size * tensor.count, head) if tensor.in_block else (blocks, max(head, size))
    return max(min(2, anatomy.layers) * blocks / anatomy.layers, head)  # the next block's arrive while this one runs
