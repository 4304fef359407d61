"""Putting new values into a model, and changing the dtype of those it has."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from easydel.checkpoints.reading import cast
from easydel.sharding.placement import place, to_host
from easydel.utils import tree
from easydel.utils.dtypes import is_float, to_numpy
from easydel.utils.paths import TreePath, flatten, join
from easydel.utils.text import did_you_mean, some

M = TypeVar("M", bound=nnx.Module)


def flat_values(params: Mapping[Any, Any]) -> dict[TreePath, Any]:
    """An NNX state, nested dicts or a flat dict, as `{path: array}`."""
    if not isinstance(params, Mapping):
        raise TypeError(f"Expected parameters as a dict or an nnx.State, not {type(params).__name__}.")
    flat = {path: leaf for path, leaf in flatten(params).items() if leaf is not None}
    return {path: tree.value_of(leaf) if isinstance(leaf, nnx.Variable) else leaf for path, leaf in flat.items()}


def merge(model: M, params: Mapping[Any, Any], tied: Mapping[TreePath, TreePath]) -> M:
    """The model with these values, each in the dtype and place of the one it replaces."""
    new, old = flat_values(params), tree.values(model, nnx.Variable)
    for duplicate, stored in tied.items():
        if duplicate in new:
            _drop_duplicate(new, duplicate, stored)
    for path in new.keys() - old.keys():
        raise ValueError(f"The model has no {join(path)!r}.{did_you_mean(join(path), map(join, old))}")
    unfilled = [join(path) for path, value in old.items() if path not in new and tree.is_abstract(value)]
    if unfilled and not tree.is_abstract(list(new.values())):
        raise ValueError(f"The model has no weights yet, and these were not given: {some(unfilled)}.")
    return tree.with_values(model, {path: _conform(path, value, old[path]) for path, value in new.items()})


def _drop_duplicate(new: dict[TreePath, Any], duplicate: TreePath, stored: TreePath) -> None:
    value = new.pop(duplicate)
    value = value.T if duplicate[-1] == "kernel" else value
    if stored not in new:
        new[stored] = value
    elif tree.is_concrete(value) and not np.array_equal(to_host(value), to_host(new[stored])):
        raise ValueError(
            f"{join(duplicate)} is tied to {join(stored)}, but the values given for them differ. "
            "To keep both, build the model with tie_word_embeddings=False."
        )


def _conform(path: TreePath, value: Any, old: Any) -> Any:
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        value = to_numpy(value)
    if value.shape != old.shape:
        raise ValueError(f"{join(path)} has the shape {old.shape}, but the value given has {value.shape}.")
    value, sharding = _cast(path, value, old.dtype), tree.sharding_of(old)
    if isinstance(value, jax.core.Tracer):
        return value
    if sharding is None:
        return jax.device_put(value) if isinstance(value, np.ndarray) else value
    return place(value, sharding)


def _cast(path: TreePath, value: Any, dtype: Any) -> Any:
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=value.sharding)
    return cast(value, dtype, join(path))


def cast_weights(model: M, dtype: Any) -> M:
    return tree.map_values(lambda path, value: _cast(path, value, dtype) if is_float(value.dtype) else value, model)


def with_dtypes(model: M, **dtypes: Any) -> M:
    """Set `dtype` or `param_dtype` on each module that has one."""
    model = tree.clone(model)
    for module in tree.find(model, nnx.Module).values():
        for name in dtypes.keys() & vars(module).keys():
            setattr(module, name, dtypes[name])
    return model
