"""Mistral (Jiang et al., 2023): Llama with a sliding window in every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from easydel.infra.factory import TaskType, register_config, register_module
from easydel.modules.decoder_classifier import DecoderClassifier
from easydel.modules.llama import LlamaConfig, LlamaForCausalLM, LlamaModel


@register_config("mistral")
class MistralConfig(LlamaConfig):
    refused: ClassVar[Mapping[str, Any]] = {
        **LlamaConfig.refused,
        "attention_bias": False,
        "mlp_bias": False,
        "layer_types": None,  # transformers opens such a file as another family, Ministral
    }

    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = 4096

    def window_at(self, depth: int) -> int | None:
        return self.sliding_window

    def check(self) -> None:
        self.require_positive("sliding_window")
        super().check()


@register_module(TaskType.BASE_MODULE, MistralConfig)
class MistralModel(LlamaModel):
    pass


@register_module(TaskType.CAUSAL_LM, MistralConfig)
class MistralForCausalLM(LlamaForCausalLM):
    decoder_class = MistralModel


@register_module(TaskType.SEQUENCE_CLASSIFICATION, MistralConfig)
class MistralForSequenceClassification(DecoderClassifier):
    trunk_class = MistralModel
