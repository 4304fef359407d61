"""The families that lean hardest on JAX's control flow, on whichever JAX and Flax are installed."""

import jax
import numpy as np
import pytest

import easydel as ed

SIZE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
IDS = np.random.default_rng(0).integers(0, 64, (2, 8))


def test_gradients_through_quantized_experts_match_a_finite_difference():
    config = ed.MixtralConfig(**SIZE, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3)
    state = ed.AutoEasyDeLModelForCausalLM.from_config(config).quantize().apply_lora_to_layers(2, "w2").to_state()
    loss = jax.jit(jax.value_and_grad(lambda params: state.merge(params).compute_loss(input_ids=IDS)[1].loss))
    before, grads = loss(state.graphstate)
    after, _ = loss(jax.tree.map(lambda value, grad: value - 0.01 * grad, state.graphstate, grads))
    expected = 0.01 * sum(np.square(grad).sum() for grad in jax.tree.leaves(grads))
    assert expected > 1e-4
    assert before - after == pytest.approx(expected, rel=0.05)


def test_a_recurrent_model_continues_from_its_state():
    model = ed.AutoEasyDeLModelForCausalLM.from_config(ed.RwkvConfig(**SIZE))
    first = model(IDS[:, :4], use_cache=True)
    rest = model(IDS[:, 4:], past_key_values=first.past_key_values)
    np.testing.assert_allclose(rest.logits, model(IDS).logits[:, 4:], atol=1e-5)
