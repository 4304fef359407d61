"""What a call gives back, under transformers' field names."""

import dataclasses
from typing import Any, dataclass_transform

import jax

from easydel.layers.cache import Cache


@dataclass_transform(frozen_default=True)
class ModelOutput:
    """Read by attribute, by name or by position, as in transformers. Each subclass is a dataclass and a pytree."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def keys(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(value for value in vars(self).values() if value is not None)

    def __getitem__(self, key: str | int | slice) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.to_tuple()[key]

    def __contains__(self, name: str) -> bool:
        return vars(self).get(name) is not None


class BaseModelOutput(ModelOutput):
    last_hidden_state: jax.Array
    past_key_values: Cache | None = None
    hidden_states: tuple[jax.Array, ...] | None = None


class CausalLMOutput(ModelOutput):
    loss: jax.Array | None
    logits: jax.Array
    past_key_values: Cache | None = None
    hidden_states: tuple[jax.Array, ...] | None = None


class MoeModelOutput(BaseModelOutput):
    router_logits: tuple[jax.Array, ...] | None = None  # [B·T, E] for each layer that has experts


class MoeCausalLMOutput(CausalLMOutput):
    aux_loss: jax.Array | None = None
    router_logits: tuple[jax.Array, ...] | None = None


class SequenceClassifierOutput(ModelOutput):
    loss: jax.Array | None
    logits: jax.Array
    hidden_states: tuple[jax.Array, ...] | None = None


class PooledOutput(ModelOutput):
    last_hidden_state: jax.Array
    pooler_output: jax.Array | None = None
    hidden_states: tuple[jax.Array, ...] | None = None


class ContrastiveOutput(ModelOutput):
    loss: jax.Array | None
    logits_per_image: jax.Array
    logits_per_text: jax.Array
    text_embeds: jax.Array
    image_embeds: jax.Array
    text_model_output: PooledOutput
    vision_model_output: PooledOutput

    @property
    def logits(self) -> jax.Array:
        """A row of scores for each image, as a classifier gives."""
        return self.logits_per_image


class Seq2SeqModelOutput(ModelOutput):
    last_hidden_state: jax.Array
    past_key_values: Cache | None = None
    decoder_hidden_states: tuple[jax.Array, ...] | None = None
    encoder_last_hidden_state: jax.Array | None = None
    encoder_hidden_states: tuple[jax.Array, ...] | None = None


class Seq2SeqLMOutput(ModelOutput):
    loss: jax.Array | None
    logits: jax.Array
    past_key_values: Cache | None = None
    decoder_hidden_states: tuple[jax.Array, ...] | None = None
    encoder_last_hidden_state: jax.Array | None = None
    encoder_hidden_states: tuple[jax.Array, ...] | None = None
