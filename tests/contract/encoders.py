"""BERT and its relatives, each with another kind of label."""

import numpy as np

from contract.case import TOKENS, Case, text
from easydel import TaskType

BERT = {
    **TOKENS,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 20,
    "num_labels": 3,
}
DISTILBERT = {**TOKENS, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "max_position_embeddings": 16}
TEXT = text(left=0)
TYPES = np.arange(32).reshape(2, 16) // 6 % 3


def case(model_type, config, labels, **inputs):
    return Case(TaskType.SEQUENCE_CLASSIFICATION, model_type, config, {**TEXT, **inputs, "labels": labels})


CASES = [
    case("bert", {**BERT, "type_vocab_size": 3, "layer_norm_eps": 0.01}, np.array([2, 0]), token_type_ids=TYPES),
    case("roberta", {**BERT, "hidden_act": "gelu_new"}, np.float32([[1, 0, 1], [0, 0, 1]]), **text()),
    case("xlm-roberta", {**BERT, "num_labels": 1, "type_vocab_size": 1}, np.float32([0.5, -2])),
    case("distilbert", {**DISTILBERT, "activation": "relu", "sinusoidal_pos_embds": True}, np.array([1, 0])),
]
