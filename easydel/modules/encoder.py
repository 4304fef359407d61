"""What every encoder shares, of text or of images: blocks without a cache, between an embedding and a pooler."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
from flax import nnx

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.outputs import PooledOutput
from easydel.infra.placing import check_runnable
from easydel.layers.context import Context
from easydel.layers.inputs import as_ids, as_mask, as_token_ids
from easydel.layers.linear import Embed
from easydel.layers.pieces import piece
from easydel.layers.stack import Block, Stack, subkey
from easydel.sharding.activations import no_ambient_mesh
from easydel.utils.errors import UnsupportedError
from easydel.utils.text import did_you_mean
from easydel.utils.tree import is_concrete


class Group(nnx.Module):
    """A level of a checkpoint's names that only holds other modules."""

    def __init__(self, **members: Any) -> None:
        for name, member in members.items():
            setattr(self, name, nnx.data(member))


class Encoder(EasyDeLBaseModule):
    """A family gives it `blocks`, `embed` and `finish`."""

    input_names: ClassVar[tuple[str, ...]]
    mask_name: ClassVar[str] = "attention_mask"
    heads_and_routers: ClassVar[tuple[str, ...]] = ()

    @property
    def blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def embed(self, inputs: dict[str, jax.Array]) -> jax.Array:
        """The first block's input."""
        raise NotImplementedError

    def finish(
        self, hidden: jax.Array, inputs: dict[str, jax.Array], context: Context
    ) -> tuple[jax.Array, jax.Array | None]:
        """`last_hidden_state` and `pooler_output`, from the last block's output."""
        return hidden, None

    def context(self, inputs: dict[str, jax.Array]) -> Context:
        mask = inputs.get(self.mask_name)
        key_mask = None if mask is None else mask.reshape(len(mask), -1)
        return Context(self.activation_sharding, self.config.attn_mechanism, key_mask, platform=self.config.platform)

    def begin(self, inputs: dict[str, Any], cache: Any, capacity: int) -> tuple[jax.Array, Context, None]:
        return self.activation_sharding.hidden(self.embed(inputs)), self.context(inputs), None

    @no_ambient_mesh()
    def encode(
        self,
        *,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_dict: bool = True,
        dropout_key: jax.Array | None = None,
        **inputs: Any,
    ) -> Any:
        check_runnable(self)
        inputs = self.prepare_inputs_for_call(**inputs)
        for name in inputs.keys() - set(self.input_names):
            raise TypeError(f"{type(self).__name__} takes no argument {name!r}.{did_you_mean(name, self.input_names)}")
        if output_attentions:
            raise UnsupportedError("output_attentions is not supported: attention weights are never kept.")
        stack = Stack.of(self)
        done = stack.run(inputs, keep_block_inputs=output_hidden_states, dropout_key=dropout_key)
        key = subkey(dropout_key, len(self.blocks) + 1)
        last, pooled = _finish(stack.shell, done.hidden, inputs, dropout_key=key)
        outputs = PooledOutput(last, pooled, (*done.block_inputs, done.hidden) if output_hidden_states else None)
        return outputs if return_dict else outputs.to_tuple()


class TextEncoder(Encoder):
    """An encoder of tokens, with a learned vector for each position."""

    input_names: ClassVar[tuple[str, ...]] = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")

    def get_input_embeddings(self) -> Embed:
        raise NotImplementedError

    def token_vectors(self, inputs: dict[str, jax.Array]) -> jax.Array:
        if "input_ids" in inputs:
            return self.get_input_embeddings()(inputs["input_ids"], self.dtype)
        return inputs["inputs_embeds"].astype(self.dtype)

    def prepare_inputs_for_call(self, **kwargs: Any) -> dict[str, Any]:
        batch, config = super().prepare_inputs_for_call(**kwargs), self.config
        if ("input_ids" in batch) == ("inputs_embeds" in batch):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if "input_ids" in batch:
            batch["input_ids"] = as_token_ids(batch["input_ids"], config.vocab_size)
        elif batch["inputs_embeds"].shape[2:] != (config.hidden_size,):
            raise ValueError(f"inputs_embeds must have the shape [batch, length, {config.hidden_size}].")
        B, T = batch["input_ids" if "input_ids" in batch else "inputs_embeds"].shape[:2]
        if "position_ids" not in batch and config.learned_positions < T:
            raise ValueError(
                f"The text has {T} tokens, but this model has learned only {config.learned_positions} positions. "
                "Tokenize with truncation=True."
            )
        if "attention_mask" in batch:
            batch["attention_mask"] = as_mask(batch["attention_mask"], (B, T))
        if "token_type_ids" in batch and "token_type_ids" not in self.input_names:
            types = batch.pop("token_type_ids")  # some tokenizers emit zeros for every model
            if is_concrete(types) and types.any():
                raise UnsupportedError(f"{config.model_type} has no token types. Leave token_type_ids out.")
        for name, setting in (("position_ids", "max_position_embeddings"), ("token_type_ids", "type_vocab_size")):
            if name in batch:
                limit = getattr(config, setting)
                batch[name] = as_ids(batch[name], name, limit, f"the config's {setting} is {limit}")
                if batch[name].shape not in ((B, T), (1, T)):
                    raise ValueError(f"{name} has the shape {batch[name].shape}, but the tokens have {(B, T)}.")
        return batch

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        output_hidden_states: bool = False,
        return_dict: bool = True,
        **kwargs: Any,
    ) -> Any:
        """`kwargs`: `token_type_ids`, `position_ids`, `inputs_embeds` and `dropout_key`."""
        flags: dict[str, Any] = {"output_hidden_states": output_hidden_states, "return_dict": return_dict}
        return self.encode(input_ids=input_ids, attention_mask=attention_mask, **flags, **kwargs)


@piece
def _finish(model: Encoder, hidden: jax.Array, inputs: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array | None]:
    return model.finish(hidden, inputs, model.context(inputs))
