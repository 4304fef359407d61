"""Decoder-only families. Every window is shorter than the text."""

import dataclasses

import numpy as np
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.granite.modeling_granite import GranitePreTrainedModel

from contract.case import TOKENS, Case, next_tokens, text
from easydel import TaskType

SIZE = {**TOKENS, "num_hidden_layers": 2, "hidden_size": 32, "max_position_embeddings": 64}
HEADS = {**SIZE, "num_attention_heads": 4}
LLAMA = {**HEADS, "num_key_value_heads": 2, "intermediate_size": 48}
GEMMA = {**LLAMA, "head_dim": 12}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 6.0]}
MIXED = ["full_attention", "sliding_attention"]
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 16}

# Each family's first config runs in `make test`.
CONFIGS = {
    "gpt2": [{**HEADS, "n_inner": 48, "scale_attn_by_inverse_layer_idx": True}],
    "llama": [{**LLAMA, "head_dim": 12, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}],
    "mistral": [{**LLAMA, "sliding_window": 5, "head_dim": 12}, {**LLAMA, "sliding_window": None}],
    "qwen2": [
        {**LLAMA, **WINDOW, "max_window_layers": 1, "tie_word_embeddings": True},
        {**LLAMA, "sliding_window": 5, "max_window_layers": 0},
    ],
    "qwen3": [{**LLAMA, **WINDOW, "max_window_layers": 0, "head_dim": 12, "attention_bias": True}],
    "smollm3": [
        {**LLAMA, **WINDOW, "no_rope_layer_interval": 2, "mlp_bias": True},
        {**LLAMA, "no_rope_layers": [0, 1], "attention_bias": True, "tie_word_embeddings": False},
    ],
    "gemma": [{**GEMMA, "hidden_act": "gelu", "attention_bias": True}, {**GEMMA, "tie_word_embeddings": False}],
    "gemma2": [
        {
            **GEMMA,
            "sliding_window": 5,
            "query_pre_attn_scalar": 7,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 4.0,
        },
        {
            **GEMMA,
            "sliding_window": 5,
            "layer_types": MIXED,
            "hidden_activation": "relu",
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
        },
    ],
    "gemma3_text": [
        {
            **GEMMA,
            "sliding_window": 5,
            "layer_types": MIXED,
            "query_pre_attn_scalar": 7,
            "final_logit_softcapping": 4.0,
            "rope_parameters": dict(zip(MIXED, [LINEAR, {"rope_type": "default", "rope_theta": 20.0}], strict=True)),
        }
    ],
    "phi": [{**LLAMA, "qk_layernorm": True, "partial_rotary_factor": 0.75, "layer_norm_eps": 0.01}, LLAMA],
    "phi3": [
        {
            **LLAMA,
            "sliding_window": 5,
            "original_max_position_embeddings": 8,
            "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.75},
        },
        {**LLAMA, "tie_word_embeddings": True},
    ],
    "olmo2": [{**LLAMA, "attention_bias": True, "rope_parameters": LINEAR}],
    "granite": [
        {
            **LLAMA,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "mlp_bias": True,
        }
    ],
    "gpt_neox": [
        {**HEADS, "intermediate_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 50},
        {
            **HEADS,
            "intermediate_size": 48,
            "use_parallel_residual": False,
            "attention_bias": False,
            "tie_word_embeddings": True,
        },
    ],
    "opt": [
        {**HEADS, "ffn_dim": 48, "word_embed_proj_dim": 24, "do_layer_norm_before": False},
        {**HEADS, "ffn_dim": 48, "enable_bias": False, "tie_word_embeddings": False},
        {**HEADS, "ffn_dim": 48, "_remove_final_layer_norm": True},
    ],
    "mixtral": [{**LLAMA, "num_local_experts": 4, "sliding_window": 5, "head_dim": 12}],
    "qwen3_moe": [
        {**LLAMA, **EXPERTS, **WINDOW, "mlp_only_layers": [0], "head_dim": 12},
        {**LLAMA, **EXPERTS, "decoder_sparse_step": 2, "norm_topk_prob": True, "attention_bias": True},
    ],
    "rwkv": [
        {**SIZE, "intermediate_size": 48, "layer_norm_epsilon": 0.01, "rescale_every": 1},
        {**SIZE, "rescale_every": 0, "tie_word_embeddings": True},
        {**SIZE, "num_hidden_layers": 5, "rescale_every": 2, "layer_norm_epsilon": 0.1},
    ],
}


class GraniteForSequenceClassification(GenericForSequenceClassification, GranitePreTrainedModel):
    """transformers has no such class, but has the head that its other decoders share."""


def language_model(family, index, config):
    blind = family == "rwkv"  # transformers' RWKV reads padding as text, so it only agrees up to the first padding
    batch, prompt = next_tokens(text(left=0 if blind else 4)), text(left=0 if blind else 4, right=0)
    return Case(TaskType.CAUSAL_LM, family, config, batch, name=str(index), quick=index == 0, prompt=prompt)


def classifier(family, config):
    """The head is shared, so `make test` takes only the trunks that differ in what it reads of them."""
    batch, quick = text() | {"labels": np.array([2, 0])}, family in ("llama", "gpt2", "opt")
    case = Case(TaskType.SEQUENCE_CLASSIFICATION, family, config | {"num_labels": 3}, batch, quick=quick)
    return dataclasses.replace(case, reference_class=GraniteForSequenceClassification) if family == "granite" else case


CASES = [language_model(family, *each) for family, configs in CONFIGS.items() for each in enumerate(configs)]
CASES += [classifier(family, configs[0]) for family, configs in CONFIGS.items() if family != "rwkv"]
