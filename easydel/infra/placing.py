"""Sharding and gathering a whole model."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.devices import host_device, platform_of, warn_of_idle_accelerator
from easydel.sharding.layout import Layout
from easydel.sharding.placement import PlaceFns, Placer, as_place_fns, as_sharding, automatic
from easydel.utils import tree
from easydel.utils.errors import warn


def layout_of(model: Any, mesh: Mapping[str, int], kind: Any = tree.WEIGHTS) -> Layout:
    """The layout that the model's config asks for, on a mesh of this shape."""
    return Layout.of(model, mesh, model.config.partition_rules, model.config.partition_axis, kind)


def placer_for(
    model: Any, fns: PlaceFns | None = None, *, shard: bool = True, whole: Any = None, kind: Any = tree.WEIGHTS
) -> Placer:
    """Plan the model's layout, with a warning for each part of the request that it can't honour."""
    by_path = as_place_fns(fns, tree.find(model, kind))
    whole = as_sharding(whole or host_device())
    if not shard:
        return Placer(whole, fns=by_path)
    mesh = model.mesh
    layout = layout_of(model, mesh.shape, kind)
    for mistake in layout.mistakes:
        warn(mistake)
    return Placer(whole, mesh, layout, by_path)


@no_ambient_mesh()
def move(model: Any, rules: Any, mesh: Mesh | None, fns: PlaceFns | None, shard: bool, kind: Any, donate: bool) -> Any:
    """Record the request in the config, then shard by it, or make every tensor whole."""
    if isinstance(rules, Mapping):
        rules, fns = None, {**rules, **(fns or {})}
    if rules is not None:
        model = model.with_config(partition_rules=rules)
    whole = None
    if mesh is not None:
        mesh = automatic(mesh)
        whole = NamedSharding(mesh, PartitionSpec())
        model = model.with_config(
            sharding_axis_dims=mesh.devices.shape, sharding_axis_names=mesh.axis_names, sharding_dcn_axis_dims=None
        )
        model.given_mesh = mesh
    placer = placer_for(model, fns, shard=shard, whole=whole, kind=kind)
    return tree.map_values(lambda path, value: placer(path, value, donate), model, kind)


def check_has_weights(model: Any) -> None:
    arrays = jax.tree.leaves(model)
    if tree.is_abstract(arrays):
        raise ValueError(
            "This model has shapes but no weights, as lazy_init made it. Fill it with merge_params_dict, or load one "
            "with from_pretrained."
        )
    if any(array.is_deleted() for array in arrays if tree.sharding_of(array) is not None):
        raise ValueError("This model's weights were given away with donate=True. Use the model that the call returned.")


def check_runnable(model: Any) -> None:
    """Raise for a model without weights, and warn of one that leaves an accelerator idle."""
    check_has_weights(model)
    if jax.default_backend() != "cpu" and model.config.backend != "cpu":
        sharding = tree.sharding_of(model)
        if sharding is not None and platform_of(sharding) == "cpu":
            warn_of_idle_accelerator(jax.default_backend())
