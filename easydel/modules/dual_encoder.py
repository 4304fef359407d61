"""What CLIP and SigLIP share: a text tower and a vision tower, scored against each other."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.outputs import ContrastiveOutput, PooledOutput
from easydel.layers.pieces import Packed, piece
from easydel.layers.stack import subkey
from easydel.modules.towers import OLD_BUFFERS, TextTower, VisionTower
from easydel.sharding.activations import no_ambient_mesh
from easydel.utils import tree
from easydel.utils.errors import UnsupportedError


class DualEncoder(EasyDeLBaseModule):
    """A family builds `text_model`, `vision_model` and `logit_scale`, and gives its `loss_function`."""

    text_model: TextTower
    vision_model: VisionTower
    logit_scale: Any
    ignored_keys = OLD_BUFFERS

    def project(self, pooled: jax.Array, modality: str) -> jax.Array:
        """From a tower's `pooler_output` to the space that both share."""
        return pooled

    def scores(self, cosines: jax.Array) -> jax.Array:
        return cosines * jnp.exp(tree.value_of(self.logit_scale).astype(jnp.float32))

    def get_input_embeddings(self) -> Any:
        return self.text_model.get_input_embeddings()

    def prepare_inputs_for_call(self, **kwargs: Any) -> dict[str, Any]:
        if kwargs.get("pixel_values") is None or kwargs.get("input_ids") is None:
            raise ValueError(
                "Give input_ids and pixel_values. For one alone, use get_text_features or get_image_features."
            )
        images = self.vision_model.prepare_inputs_for_call(pixel_values=kwargs.pop("pixel_values"))
        return self.text_model.prepare_inputs_for_call(**kwargs) | images

    def get_text_features(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> PooledOutput:
        """The text tower's outputs. `pooler_output` is each text's vector, not yet of unit length."""
        return self._projected(self.text_model(input_ids, attention_mask, **kwargs), "text", kwargs)

    def get_image_features(self, pixel_values: Any, **kwargs: Any) -> PooledOutput:
        """The vision tower's outputs. `pooler_output` is each image's vector, not yet of unit length."""
        return self._projected(self.vision_model(pixel_values, **kwargs), "image", kwargs)

    @no_ambient_mesh()
    def _projected(self, outputs: PooledOutput, modality: str, options: dict[str, Any]) -> PooledOutput:
        key = subkey(options.get("dropout_key"), 2**16)  # beyond those of the tower's blocks
        vectors = _project(self._head(), outputs.pooler_output, modality=modality, dropout_key=key)
        return dataclasses.replace(outputs, pooler_output=vectors)

    def _head(self) -> Packed:
        return Packed.of(self.without(self.text_model, self.vision_model))

    @no_ambient_mesh()
    def __call__(
        self,
        input_ids: Any = None,
        pixel_values: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        *,
        return_loss: bool = False,
        output_hidden_states: bool = False,
        interpolate_pos_encoding: bool = False,
        return_dict: bool = True,
        dropout_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """Score every text against every image. The loss takes image i to go with text i."""
        if interpolate_pos_encoding:
            raise UnsupportedError(
                "interpolate_pos_encoding is not supported. Resize images to the config's image_size."
            )
        named = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        batch = self.prepare_inputs_for_call(**named, pixel_values=pixel_values, **kwargs)
        flags: dict[str, Any] = {"output_hidden_states": output_hidden_states}
        images = self.get_image_features(batch.pop("pixel_values"), **flags, dropout_key=subkey(dropout_key, 0))
        texts = self.get_text_features(**batch, **flags, dropout_key=subkey(dropout_key, 1))
        scored = _score(self._head(), texts.pooler_output, images.pooler_output)
        loss = self.loss_function(scored[0]).loss if return_loss else None
        outputs = ContrastiveOutput(loss, *scored, texts, images)  # type: ignore[call-arg]
        return outputs if return_dict else outputs.to_tuple()


def _projection(model: DualEncoder, pooled: jax.Array, modality: str) -> jax.Array:
    return model.project(pooled, modality)


_project = piece(_projection, static_argnames="modality")


@piece
def _score(model: DualEncoder, texts: jax.Array, images: jax.Array) -> tuple[jax.Array, ...]:
    """In float32: the scale is near 100, which would magnify the rounding of a cosine."""
    texts, images = (x.astype(jnp.float32) for x in (texts, images))
    texts, images = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (texts, images))
    per_image = model.scores(jnp.einsum("ID,TD->IT", images, texts, precision="highest"))
    return per_image, per_image.T, texts, images
