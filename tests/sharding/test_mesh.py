import jax
import numpy as np
import pytest

import easydel as ed
from easydel.sharding.mesh import factorings
from tiny import run_python


def ids(mesh):
    return np.vectorize(lambda device: device.id)(mesh.devices)


def test_minus_one_takes_the_rest():
    assert dict(ed.create_mesh((2, -1, 2, 1)).shape) == {"dp": 2, "fsdp": 2, "tp": 2, "sp": 1}
    assert dict(ed.create_mesh((-1, 2), ("data", "model"), backend="cpu").shape) == {"data": 4, "model": 2}
    assert ed.create_mesh((1, 1, 1, 1)).size == 1
    assert len(set(factorings(8, 4))) == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axis_dims": (1, 3, 2, 1)}, r"needs 6 devices, but there are 8. Meshes that fit: \(1, 4, 2, 1\)"),
        ({"axis_dims": (1, -1, 3, 1)}, "a multiple of 3"),
        ({"axis_dims": (1, -1, 16, 1)}, r"simulate_devices\(16\)"),
        ({"axis_dims": (-1, -1, 1, 1)}, "at most one -1"),
        ({"axis_dims": (0, 8, 1, 1)}, "positive"),
        ({"axis_dims": (2, 4)}, "one size for each"),
        ({"axis_dims": (2, 4), "axis_names": ("a", "a")}, "distinct"),
        ({"backend": "abacus"}, "not one of EasyDeLBackends"),
        ({"backend": "gpu"}, "backend='gpu' is not available"),
        ({"dcn_axis_dims": (2, 1, 1, 1)}, "must divide"),
    ],
)
def test_a_mesh_that_cannot_be_made_says_why(arguments, message):
    with pytest.raises(ValueError, match=message):
        ed.create_mesh(**arguments)


def test_only_dcn_axes_cross_slices():
    slices = ids(ed.create_mesh((2, 1, 4, 1), dcn_axis_dims=(1, 1, 2, 1)))[:, 0, :, 0] // 4
    assert slices.tolist() == [[0, 0, 1, 1], [0, 0, 1, 1]]
    assert (ids(ed.create_mesh((2, 1, 4, 1)))[:, 0, :, 0] // 4).tolist() == [[0] * 4, [1] * 4]


def test_asking_for_devices_twice_or_too_late():
    assert ed.simulate_devices(8) == jax.devices()
    with pytest.raises(RuntimeError, match=r"started with 8 .* Restart the kernel"):
        ed.simulate_devices(4)
    assert jax.device_count() == 8


def test_a_long_queue_of_collectives_does_not_hang():
    sharding = jax.NamedSharding(ed.create_mesh((1, 2, 4, 1)), jax.P("fsdp", "tp"))
    x = w = jax.device_put(np.full((256, 256), 1 / 256, np.float32), sharding)
    step = jax.jit(lambda x, w: x @ w @ w, out_shardings=sharding)
    for _ in range(200):
        x = step(x, w)
    np.testing.assert_allclose(x, 1 / 256, rtol=1e-4)


@pytest.mark.slow
def test_planning_starts_no_backend_and_importing_loads_nothing():
    run_python("""
        import os, sys
        before = dict(os.environ)
        import easydel as ed
        assert not {"jax", "numpy", "torch", "transformers"} & set(sys.modules) and os.environ == before
        report = ed.explain_sharding(ed.LlamaConfig(), (1, 64, 4, 1))
        assert report.bytes_per_device < 2**27 and not {"torch", "transformers"} & set(sys.modules)
        before = dict(os.environ)
        assert len(ed.simulate_devices(3)) == 3 and os.environ == before
    """)
