"""`jax.distributed.initialize` is a mock throughout: left to itself, it would look for a cluster."""

from unittest import mock

import jax
import pytest

import easydel as ed

VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with mock.patch.object(jax.distributed, "initialize", autospec=True) as stand_in:
        yield stand_in


def test_with_no_address_jax_asks_the_cluster(initialize):
    ed.join_hosts(initialization_timeout=5)
    initialize.assert_called_once_with(initialization_timeout=5)
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(ed.HostError, match="set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES, JAX_PROCESS_ID"):
        ed.join_hosts()


@pytest.mark.parametrize(
    ("name", "loopback"), [("127.0.0.1", True), ("localhost", True), ("[::1]", True), ("a", False)]
)
def test_with_an_address_nothing_is_detected(initialize, monkeypatch, name, loopback):
    for variable, value in zip(VARIABLES, (f"{name}:8476", "4", "3"), strict=True):
        monkeypatch.setenv(variable, value)
    ed.join_hosts(process_id=0)
    bind = {"coordinator_bind_address": f"{name}:8476"} if loopback else {}
    initialize.assert_called_once_with(f"{name}:8476", 4, 0, cluster_detection_method="deactivate", **bind)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2), "JAX_PROCESS_ID is not set"),
        (("127.0.0.1", 2, 0), "name and a port"),
        (("127.0.0.1:1", 2, 2), "not 2 of 2"),
        (("127.0.0.1:1", "two", 0), "not 0 of 'two'"),
    ],
)
def test_a_wrong_address_or_id_is_named(initialize, arguments, message):
    with pytest.raises(ValueError, match=message):
        ed.join_hosts(*arguments)
    initialize.assert_not_called()


def test_joining_again_does_nothing(initialize, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    ed.join_hosts()
    initialize.assert_not_called()
