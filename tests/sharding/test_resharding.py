import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from easydel.sharding.placement import place


@pytest.mark.parametrize(("devices", "spec"), [(1, P()), (8, P()), (8, P(None, "x")), (4, P("x"))])
def test_moving_an_array_leaves_no_host_copy_on_the_original(devices, spec):
    values = np.arange(256.0, dtype=np.float32).reshape(16, 16)
    original = jax.device_put(values, NamedSharding(Mesh(np.array(jax.devices()), ("x",)), P("x")))
    target = NamedSharding(Mesh(np.array(jax.devices()[:devices]), ("x",)), spec)
    moved = place(original, target)
    assert original._npy_value is None  # where JAX keeps an array's whole value once it has read it
    assert moved.sharding == target
    np.testing.assert_array_equal(moved, values)
    np.testing.assert_array_equal(original, values)
