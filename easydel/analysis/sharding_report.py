"""Where each of a model's tensors goes on a mesh, and why."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pandas as pd

from easydel.analysis.subject import as_model
from easydel.infra.placing import layout_of
from easydel.sharding.layout import bytes_per_device
from easydel.sharding.mesh import mesh_shape
from easydel.utils.paths import join
from easydel.utils.text import format_bytes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShardingReport:
    """`table` has a row for each tensor. Its bytes are exact: the loader places tensors by the same resolver."""

    table: pd.DataFrame
    warnings: list[str]
    mesh: dict[str, int]

    @property
    def bytes_per_device(self) -> int:
        return int(self.table.bytes_per_device.sum())

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh.items())
        headline = f"{len(self.table)} tensors on ({axes}): {format_bytes(self.bytes_per_device)} a device (exact)"
        return "\n".join([headline, *(f"  {warning}" for warning in self.warnings)])


def explain_sharding(
    model: Any, sharding_axis_dims: Sequence[int] | None = None, partition_rules: Any = None
) -> ShardingReport:
    """The layout that `shard_model` would give. The mesh and rules default to the model's own.

    `model` may also be a Hub name, a folder or a config. A mesh without a -1 needs no devices.
    """
    model = as_model(model)
    if partition_rules is not None:
        model = model.with_config(partition_rules=partition_rules)
    config = model.config
    dims = config.sharding_axis_dims if sharding_axis_dims is None else sharding_axis_dims
    layout = layout_of(model, mesh_shape(dims, config.sharding_axis_names, config.backend))
    rows = [
        {
            "path": join(path),
            "shape": value.shape,
            "spec": tensor.spec,
            "rule": tensor.rule,
            "shard_shape": tensor.shard_shape,
            "bytes_per_device": bytes_per_device(value, tensor.spec, layout.mesh),
            "note": tensor.note,
        }
        for (path, value), tensor in zip(model.parameters.items(), layout.tensors.values(), strict=True)
    ]
    return ShardingReport(pd.DataFrame(rows), layout.mistakes + layout.fallbacks, layout.mesh)
