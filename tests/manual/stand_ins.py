"""Tiny random models with the config, tokenizer and processor of those that the manual and the lessons name."""

import json

import torch
import transformers

NAMES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "ImageTextToText",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "google-t5/t5-small": "Seq2SeqLM",
    "google/flan-t5-small": "Seq2SeqLM",
    "google/siglip-base-patch16-224": "ZeroShotImageClassification",
    "gpt2": "CausalLM",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}
_SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads""",
    16: "head_dim d_kv",
    64: "hidden_size n_embd dim d_model projection_size",
    128: "intermediate_size hidden_dim d_ff encoder_ffn_dim decoder_ffn_dim",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(settings):
    return {
        key: _shrunk(value) if isinstance(value, dict) else _SMALL.get(key, value) for key, value in settings.items()
    }


def build(name, folder):
    """Everything but the weights comes from the Hub."""
    folder.mkdir(parents=True)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    real = transformers.AutoConfig.from_pretrained(name)
    config = type(real).from_dict(_shrunk(json.loads(real.to_json_string(use_diff=False))))
    torch.manual_seed(0)
    getattr(transformers, f"AutoModelFor{NAMES[name]}").from_config(config).save_pretrained(folder)
    if NAMES[name] not in ("SequenceClassification", "ZeroShotImageClassification"):
        generation = transformers.GenerationConfig.from_pretrained(name)
        generation.max_length = 24  # a random model never stops by itself
        generation.save_pretrained(folder)
