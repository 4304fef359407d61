"""Calibration and the error report on whichever JAX and Flax are installed, with no torch."""

import jax
import numpy as np

import easydel as ed

CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
BATCH = {"input_ids": np.random.default_rng(0).integers(0, 8, (4, 32))}


def test_calibration_beats_the_reported_kl_of_plain_rounding():
    model = ed.AutoEasyDeLModelForCausalLM.from_config(CONFIG).shard_model()
    report = ed.quantization_error(model, "nf4", 16, BATCH, quantization_pattern="proj|lm_head")
    calibrated = model.quantize(recipe=report.recipe(report.total_bytes), calibration=BATCH, verbose=False)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(calibrated.parameters)) == report.total_bytes
    p, q = (jax.nn.log_softmax(np.asarray(each(**BATCH).logits)) for each in (model, calibrated))
    assert 0 < (np.exp(p) * (p - q)).sum(-1).mean() < report.kl / 2
