"""Batches to which each host brings rows of its own, from a data set that no other host reads."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel.sharding import hosts
from easydel.training.data import Batches
from easydel.utils.errors import HostError


class HostBatches:
    """This host's `Batches`, made as many and as wide as the others'. Every host must make each call.

    An epoch lasts until the longest data set ends, and hosts that have run out give masked rows. With `drop_last` it
    ends with the shortest.
    """

    def __init__(self, own: Batches, drop_last: bool) -> None:
        hosts.agree("Give every host rows of the same kind.", columns=own.columns)
        outlines = hosts.gather(own.outline)
        own.match(outlines, (min if drop_last else max)(outline["count"] for outline in outlines))
        self._own = own

    def __len__(self) -> int:
        return len(self._own)

    def get(self, epoch: int, index: int) -> dict[str, np.ndarray]:
        return self._own.get(epoch, index, max(hosts.gather(self._own.width(epoch, index))))

    def count_tokens(self, batch: dict[str, np.ndarray]) -> int:
        return sum(hosts.gather(self._own.count_tokens(batch)))


def own_rows(rows: int, name: str) -> int:
    """A host's share of a microbatch."""
    if rows % jax.process_count():
        raise ValueError(
            f"With dataset_per_host, the {jax.process_count()} hosts must bring equal shares of a batch, but it has "
            f"{rows} row(s). Change {name}."
        )
    return rows // jax.process_count()


def joint_fingerprint(fingerprint: str, per_host: bool, name: str) -> str:
    """Of all hosts' data. It must be the same on each, or with `per_host` differ in training."""
    if not per_host:
        advice = "Give every host the same rows in the same order, or set dataset_per_host=True."
        hosts.agree(advice, **{name: fingerprint})
        return fingerprint
    found = hosts.gather(fingerprint)
    if name == "train_dataset" and len(set(found)) < len(found):
        raise HostError(
            "dataset_per_host is set, but two hosts have the same train_dataset, so each row would be learned twice in "
            "a step. Give each its own, by jax.process_index()."
        )
    return hosts.digest(found)


def join_rows(own: np.ndarray, batch_dim: int) -> Any:
    """One array of every host's rows, in order of host. They stay on that host's devices."""
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.array(devices).reshape(jax.process_count(), -1), ("hosts", "devices"))
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(*[None] * batch_dim, "hosts")), own)
