"""Finding devices, and simulating more of them."""

import functools
import operator
from typing import Any

import jax

from easydel.utils.enums import EasyDeLBackends
from easydel.utils.errors import warn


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
    return jax.local_devices(backend="cpu")


def devices_of(backend: str | None) -> list[Any]:
    """All devices of a backend; by default, of the best one that JAX found."""
    try:
        return jax.devices(None if backend is None else EasyDeLBackends(backend).value)
    except RuntimeError as error:
        raise ValueError(
            f"backend={str(backend)!r} is not available: JAX runs on {jax.default_backend()!r} here. "
            "Leave `backend` out, or install the JAX build for that hardware."
        ) from error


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
