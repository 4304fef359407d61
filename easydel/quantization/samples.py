"""The batch that a model is calibrated or compared on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

ROW_LENGTH = 256

Batch = dict[str, Any]


def split_batch(model: Any, batch: Any, argument: str, tokens: int) -> list[Batch]:
    """The checked batch in parts of whole rows, about `tokens` tokens each, so that its size doesn't bound memory."""
    if not isinstance(batch, Mapping) or not batch:
        raise TypeError(
            f"{argument} must be a batch of the model's inputs, such as {{'input_ids': ids}} or what a tokenizer "
            f"gives, not {batch!r:.60}."
        )
    batch = model.prepare_inputs_for_call(**{name: value for name, value in batch.items() if name != "labels"})
    if "attention_mask" in batch and not np.any(batch["attention_mask"]):
        raise ValueError(f"{argument} holds only padding: its attention_mask is 0 everywhere.")
    sizes = {name: len(value) for name, value in batch.items() if np.ndim(value)}
    count = max(sizes.values())
    if "input_ids" not in batch or not set(sizes.values()) <= {1, count} or sizes["input_ids"] != count:
        return [batch]  # images, for one, needn't come one to a row
    step = max(tokens // batch["input_ids"].shape[1], 1)
    return [
        {name: value[start : start + step] if sizes.get(name) == count else value for name, value in batch.items()}
        for start in range(0, count, step)
    ]


def padding_masks(batch: Batch) -> tuple[Any, ...]:
    """The batch's masks, those of the model's output first."""
    return tuple(batch[name] != 0 for name in ("decoder_attention_mask", "attention_mask") if name in batch)


def batch_of_text(model: Any, tokenizer: Any, text: str) -> Batch:
    """All of a text, cut into padded rows of a few fixed lengths, so that an edit seldom needs a compile."""
    ids = np.asarray(tokenizer(text)["input_ids"], np.int32).ravel()
    if not ids.size:
        raise ValueError("The tokenizer made no tokens of this text. Check that it is the model's own.")
    length = min(ROW_LENGTH, -(-len(ids) // 64) * 64, model.config.learned_positions or ROW_LENGTH)
    rows = np.pad(ids, (0, -len(ids) % length)).reshape(-1, length)
    return {"input_ids": rows, "attention_mask": (np.arange(rows.size) < len(ids)).reshape(rows.shape)}
