"""T5, BART and Whisper."""

import numpy as np
import torch

from contract.case import PAD, TOKENS, Case, text
from easydel import TaskType
from tiny import token_ids

T5 = TOKENS | {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_heads": 4, "num_layers": 2, "decoder_start_token_id": PAD}
# Distances run past the last bucket.
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}
GATED = T5 | {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1, "tie_word_embeddings": False}
# As an unscaled head, a table of unit variance gives logits so large that float32 itself is off by 1e-4.
UNSCALED = {"feed_forward_proj": "gated-silu", "initializer_factor": 0.2}
SIDES = TOKENS | {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
SIDES |= {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 40}
BART = SIDES | {"max_position_embeddings": 40, "scale_embedding": True}
# large-v3-turbo's shape at a small width.
WHISPER = SIDES | {"num_mel_bins": 128, "encoder_layers": 3, "max_source_positions": 20, "max_target_positions": 40}
WHISPER |= {"decoder_start_token_id": 1, "begin_suppress_tokens": [2]}

LABELS = np.where(np.arange(10) < np.array([[10], [6]]), token_ids(2, 10, seed=1), -100)
DECODER = {"decoder_input_ids": token_ids(2, 10, seed=2)}
AUDIO = {"input_features": np.random.default_rng(0).standard_normal((2, 128, 40), np.float32)}
SENTENCES = text(left=0)
SENTENCES["input_ids"][[0, 0, 1, 1], [5, 15, 8, 12]] = TOKENS["eos_token_id"]


def own_head(model):
    """transformers 5 ties every new T5, whatever its config says."""
    model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))


def logit_bias(model):
    """It is a buffer in transformers, and counts among the parameters here."""
    model.final_logits_bias = torch.nn.Parameter(model.final_logits_bias.normal_(), requires_grad=False)


def writes(model_type, config, inputs, task=TaskType.SEQUENCE_TO_SEQUENCE, **options):
    batch = inputs | {"labels": LABELS}
    return Case(task, model_type, config, batch, prompt=inputs, base_batch=inputs | DECODER, **options)


CASES = [
    writes("t5", T5, text()),
    writes("t5", GATED, text(), name="gated", prepare=own_head, quick=False),
    writes("t5", GATED | UNSCALED, text(), name="tied-unscaled", quick=False),
    writes("bart", BART, text(), prepare=logit_bias),
    writes("bart", BART | {"tie_word_embeddings": False, "scale_embedding": False}, text(), name="untied", quick=False),
    Case(TaskType.SEQUENCE_CLASSIFICATION, "bart", BART, SENTENCES | {"labels": np.array([2, 0])}, quick=False),
    writes("whisper", WHISPER, AUDIO, TaskType.SPEECH_SEQUENCE_TO_SEQUENCE),
    writes(
        "whisper",
        WHISPER | {"tie_word_embeddings": False, "activation_function": "relu", "scale_embedding": True},
        AUDIO,
        TaskType.SPEECH_SEQUENCE_TO_SEQUENCE,
        name="untied",
        quick=False,
    ),
]
