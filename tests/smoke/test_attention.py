"""The attention paths lean on shard_map and Pallas, which change between releases of JAX."""

import jax
import numpy as np
import pytest

import easydel as ed

CONFIG = {"model_type": "mistral", "vocab_size": 97, "hidden_size": 32, "num_attention_heads": 4}
CONFIG |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "intermediate_size": 16, "sliding_window": 200}
IDS = np.random.default_rng(0).integers(3, 97, (2, 531))
MASK = np.arange(531) >= np.array([[0], [40]])


@jax.jit
@jax.value_and_grad
def step(model):
    return model.compute_loss(input_ids=IDS, attention_mask=MASK)[1].loss


@pytest.fixture(scope="module")
def model():
    return ed.AutoEasyDeLModelForCausalLM.from_config(CONFIG | {"initializer_range": 0.2})


@pytest.mark.parametrize("mechanism", ["ring", "splash"])
def test_loss_and_gradients_are_the_plain_paths(model, mechanism):
    changed = model.with_config(attn_mechanism=mechanism, sharding_axis_dims=(1, 2, 2, 2)).shard_model()
    for ours, plain in zip(jax.tree.leaves(step(changed)), jax.tree.leaves(step(model)), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5, rtol=0, equal_nan=False)


def test_auto_lowers_to_splash_for_a_tpu_only(model):
    traced = jax.jit(lambda model: model(np.tile(IDS, 2)).logits).trace(model)
    found = ["tpu_custom_call" in traced.lower(lowering_platforms=(each,)).as_text() for each in ("tpu", "cpu")]
    assert found == [True, False]
