"""The sequence-classification head that every attention decoder shares."""

from typing import Any

import jax
import jax.numpy as jnp

from easydel.layers.init import Init
from easydel.layers.linear import Linear
from easydel.modules.classifier import SequenceClassifier
from easydel.sharding.axes import Dim
from easydel.utils.errors import UnsupportedError


class DecoderClassifier(SequenceClassifier):
    """Scores the last token of each row, which alone has seen the whole text. A family names its `trunk_class`."""

    new_head = ("score",)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.base_model_prefix = cls.trunk_class.base_model_prefix
        cls.ignored_keys = cls.trunk_class.ignored_keys
        cls.heads_and_routers = (r"^score$", *cls.trunk_class.heads_and_routers)

    def build_head(self, init: Init) -> None:
        self.score = Linear(Dim(self.trunk.token_width, "embed"), Dim(self.config.num_labels), init, bias=False)

    def prepare_inputs_for_call(self, **kwargs: Any) -> dict[str, Any]:
        if kwargs.get("use_cache") or kwargs.get("segment_ids") is not None:
            raise UnsupportedError("A classifier keeps no cache and scores whole rows: no use_cache, no segment_ids.")
        if kwargs.get("output_router_logits"):
            raise UnsupportedError("A classifier gives no router logits. Its trunk does: call `model.trunk`.")
        batch = super().prepare_inputs_for_call(**kwargs)
        batch.pop("segment_ids", None)  # made from position_ids, which the trunk will do again
        return batch

    def classify(self, outputs: Any, batch: dict[str, jax.Array]) -> jax.Array:
        """transformers knows padding by `pad_token_id` alone. The mask counts too here, so the id may be unset."""
        hidden = outputs.last_hidden_state
        real = batch.get("attention_mask", jnp.ones(hidden.shape[:2], bool))
        if "input_ids" in batch and self.config.pad_token_id is not None:
            real &= batch["input_ids"] != self.config.pad_token_id
        last = (real * jnp.arange(real.shape[1])).argmax(axis=1)
        return self.score(jnp.take_along_axis(hidden, last[:, None, None], axis=1)[:, 0])
