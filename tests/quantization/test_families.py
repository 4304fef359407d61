"""Calibration knows no family: it finds a model's stacks by running it."""

import numpy as np
import pytest

import easydel as ed
from real_text import kl

IDS = np.random.default_rng(0).integers(3, 12, (4, 32))
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 4, "num_layers": 1, "num_decoder_layers": 1}
MIXTRAL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_local_experts": 2,
    "initializer_range": 0.2,
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "config", "inputs"),
    [
        ("Seq2SeqLM", {"model_type": "t5", **T5}, {"decoder_input_ids": IDS[:, :16]}),
        ("CausalLM", {"model_type": "mixtral", **MIXTRAL}, {}),
    ],
)
def test_calibration_lowers_the_reported_kl(task, config, inputs):
    model = getattr(ed, f"AutoEasyDeLModelFor{task}").from_config({"vocab_size": 32, **config})
    batch = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), **inputs}
    calibrated = model.quantize("nf4", 16, calibration=batch, verbose=False).dequantize()
    plain = ed.quantization_error(model, "nf4", 16, batch).kl
    assert 0 < kl(model(**batch).logits, calibrated(**batch).logits) < 0.9 * plain
