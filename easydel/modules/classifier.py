"""What every sequence classifier shares: a trunk, a head that a base checkpoint may lack, and the loss."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.loss_utils import LossMetrics
from easydel.infra.outputs import SequenceClassifierOutput
from easydel.infra.task_losses import classification_loss
from easydel.layers.init import Init
from easydel.layers.pieces import Packed, piece
from easydel.layers.stack import subkey
from easydel.sharding.activations import no_ambient_mesh
from easydel.utils.paths import TreePath


class SequenceClassifier(EasyDeLBaseModule):
    """A trunk under a classification head.

    A family gives `trunk_class`, `build_head` and `classify`, and names the head's modules in both `new_head`
    (which a base checkpoint may lack) and `heads_and_routers` (which quantization and LoRA spare).
    """

    trunk_class: ClassVar[type[EasyDeLBaseModule]]
    new_head: ClassVar[tuple[str, ...]] = ("classifier",)
    heads_and_routers: ClassVar[tuple[str, ...]] = (r"^classifier\b",)

    def build(self, init: Init) -> None:
        setattr(self, self.base_model_prefix, self.build_trunk(init))
        self.build_head(init)

    def build_trunk(self, init: Init) -> Any:
        return self.submodel(self.trunk_class, init)

    def build_head(self, init: Init) -> None:
        raise NotImplementedError

    def classify(self, outputs: Any, batch: dict[str, jax.Array]) -> jax.Array:
        """Logits [B, C] from the trunk's outputs and the call's arrays. It runs compiled, without the trunk."""
        raise NotImplementedError

    @property
    def trunk(self) -> Any:
        return getattr(self, self.base_model_prefix)

    @property
    def blocks(self) -> Any:
        return self.trunk.blocks

    @property
    def tied_weights(self) -> Mapping[TreePath, TreePath]:
        prefix = self.base_model_prefix
        return {(prefix, *duplicate): (prefix, *stored) for duplicate, stored in self.trunk.tied_weights.items()}

    @property
    def loss_function(self) -> Callable[..., LossMetrics]:
        return functools.partial(classification_loss, problem_type=self.config.problem_type)

    def get_input_embeddings(self) -> Any:
        return self.trunk.get_input_embeddings()

    def prepare_inputs_for_call(self, **kwargs: Any) -> dict[str, Any]:
        return self.trunk.prepare_inputs_for_call(**kwargs)

    @no_ambient_mesh()
    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        labels: Any = None,
        output_hidden_states: bool = False,
        return_dict: bool = True,
        dropout_key: jax.Array | None = None,
        **kwargs: Any,
    ) -> Any:
        """`kwargs` are the trunk's, such as `token_type_ids`, `position_ids` and `inputs_embeds`."""
        batch = self.prepare_inputs_for_call(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        features = self.trunk(**batch, output_hidden_states=output_hidden_states, dropout_key=subkey(dropout_key, 0))
        arrays = {name: value for name, value in batch.items() if hasattr(value, "shape")}
        logits = _classify(Packed.of(self.without(self.trunk)), features, arrays, dropout_key=subkey(dropout_key, 1))
        loss = None if labels is None else self.loss_function(logits, labels, batch).loss
        outputs = SequenceClassifierOutput(loss, logits, getattr(features, "hidden_states", None))
        return outputs if return_dict else outputs.to_tuple()


@piece
def _classify(model: SequenceClassifier, outputs: Any, batch: dict[str, jax.Array]) -> jax.Array:
    return model.classify(outputs, batch)
