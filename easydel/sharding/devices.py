"""Finding devices, and simulating more of them."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from easydel.utils.enums import EasyDeLBackends
from easydel.utils.errors import warn
from easydel.utils.tree import sharding_of

_THREADS = "PJRT_NPROC"


def simulate_devices(n: int) -> list[Any]:
    """Split this machine's CPU into `n` JAX devices, and return them. Call it before any other use of JAX.

    They shard and communicate as real chips do, but share the same cores and memory.
    """
    if operator.index(n) < 1:
        raise ValueError(f"Cannot simulate {n} devices: ask for 1 or more.")
    try:
        jax.config.update("jax_num_cpu_devices", operator.index(n))
    except RuntimeError:
        have = jax.local_device_count("cpu")
        if have != n:
            raise RuntimeError(
                f"JAX has already started with {have} CPU device(s), so it is too late to ask for {n}. Restart the "
                f"kernel (or the program) and call simulate_devices({n}) before anything else uses JAX."
            ) from None
    with _spare_threads(n):
        return jax.local_devices(backend="cpu")


@contextlib.contextmanager
def _spare_threads(devices: int) -> Iterator[None]:
    """Size XLA's CPU thread pool, which it reads from the environment once, as the backend starts.

    With 32 programs in flight, XLA before jax 0.12 parks a thread for each device to wait for room. By default the
    pool has only that many, so none is left to run the collectives, and the process aborts.
    """
    ours = devices > 1 and _THREADS not in os.environ
    if ours:
        os.environ[_THREADS] = str(max(2 * devices + 1, os.cpu_count() or 1))
    try:
        yield
    finally:
        if ours:
            del os.environ[_THREADS]


def platform_of(sharding: Any) -> str:
    return next(iter(sharding.device_set)).platform


def pace(array: Any) -> None:
    """On several CPU devices, wait for this result: those made through XLA_FLAGS have no `_spare_threads`."""
    sharding = sharding_of(array)
    if sharding is not None and len(sharding.device_set) > 1 and platform_of(sharding) == "cpu":
        array.block_until_ready()


def wait_for_hosts(name: str) -> None:
    """A plain barrier. `hosts.all_or_none` is one that also passes on a host's error."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def devices_of(backend: str | None) -> list[Any]:
    """All devices of a backend; by default, of the best one that JAX found."""
    try:
        return jax.devices(None if backend is None else EasyDeLBackends(backend).value)
    except RuntimeError as error:
        raise ValueError(
            f"backend={str(backend)!r} is not available: JAX runs on {jax.default_backend()!r} here. "
            "Leave `backend` out, or install the JAX build for that hardware."
        ) from error


def own_device(backend: str | None) -> Any:
    """This process's first device of a backend."""
    return next(device for device in devices_of(backend) if device.process_index == jax.process_index())


def host_device() -> Any:
    """This process's first CPU device, or its first device where JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


@functools.cache
def warn_of_idle_accelerator(accelerator: str) -> None:
    """Say, once, that the weights are on the CPU beside faster hardware."""
    warn(
        f"This model's weights are on the CPU, so it runs there while the {accelerator.upper()} is idle. "
        "Use `model = model.shard_model()`, or load it with `auto_shard_model=True`."
    )
