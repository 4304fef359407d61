"""Encoder-decoders and beam search, on random models and without torch."""

import numpy as np

import easydel as ed


def test_t5_beams_score_their_texts_as_a_whole_call_does():
    config = ed.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=2)
    model, ids = ed.AutoEasyDeLModelForSeq2SeqLM.from_config(config), np.array([[5, 6, 7, 1]])
    outputs = model.generate(ids, num_beams=2, max_new_tokens=4, min_new_tokens=4)
    loss = model(ids, labels=outputs.sequences[:, 1:]).loss
    np.testing.assert_allclose(outputs.sequences_scores, -loss, atol=1e-4)


def test_whisper_decodes_the_same_with_its_cache_as_in_one_call():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = ed.WhisperConfig(vocab_size=64, d_model=16, max_source_positions=8, decoder_start_token_id=1, **sizes)
    model = ed.AutoEasyDeLModelForSpeechSeq2Seq.from_config(config)
    features = np.random.default_rng(0).standard_normal((1, 80, 16), np.float32)
    outputs = model.generate(features, max_new_tokens=3, output_logits=True)
    whole = model(features, decoder_input_ids=outputs.sequences[:, :-1]).logits
    np.testing.assert_allclose(np.stack(outputs.logits, axis=1), whole, atol=1e-4)
