"""What a model's export consists of: documents, tensors and, beside a base, its adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from easydel.checkpoints import peft_format, quantized_files, writing
from easydel.checkpoints.key_map import key_map
from easydel.formats.quantized import QuantizedArray
from easydel.infra.placing import check_has_weights
from easydel.lora import fold
from easydel.lora.attach import adapters_of
from easydel.sharding.placement import to_host
from easydel.utils import tree
from easydel.utils.files import StrPath
from easydel.utils.logs import logger


def documents(model: Any) -> dict[str, dict[str, Any]]:
    dtype = model.param_dtype.name
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": dtype, "torch_dtype": dtype}
    generation = {writing.GENERATION_CONFIG: model.generation_config.to_dict()} if model.can_generate else {}
    return {writing.CONFIG: config} | generation


def tensors(model: Any, dequantized: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Each base weight on the host, one at a time, under Hugging Face's key and in its axis order."""
    values = tree.values(model)
    for path, entry in key_map(model).items():
        value = values[path]
        if dequantized and isinstance(value, QuantizedArray):
            value = value.dequantize(model.param_dtype)
        value = entry.to_file(jax.tree.map(to_host, value))
        if isinstance(value, QuantizedArray):
            yield from quantized_files.as_tensors(entry.key, value)
        else:
            yield entry.key, np.asarray(value, order="C")  # safetensors would scramble a transposed view


def save_model(model: Any, directory: StrPath, tokenizer: Any, max_shard_size: int | str) -> None:
    check_has_weights(model)
    folder, source = Path(directory).expanduser(), model.origin.value.source
    adapter = peft_format.adapter_files(model, source) if adapters_of(model) else None
    if not adapter and (folder / peft_format.ADAPTER_CONFIG).exists() and not (folder / writing.CONFIG).exists():
        raise FileExistsError(f"{folder} holds an adapter, which would be applied to this model. Use another folder.")

    contents, values = documents(model), tree.values(model)
    quantized = {
        entry.key: jax.eval_shape(entry.to_file, tree.shapes_of(values[path]))
        for path, entry in key_map(model).items()
        if isinstance(values[path], QuantizedArray)
    }
    if quantized:
        contents[writing.CONFIG]["quantization_config"] = quantized_files.describe(quantized)
    tokenizer = source if tokenizer is None else tokenizer
    writing.save_folder(directory, contents, tensors(model), tokenizer, max_shard_size, adapter)
    if quantized:
        logger.info("Only easydel reads the quantized weights in %s. For transformers, dequantize() first.", directory)


def save_adapter(model: Any, directory: StrPath) -> None:
    check_has_weights(model)
    writing.save_adapter_folder(directory, *peft_format.adapter_files(model, model.origin.value.source))


def to_torch(model: Any, **kwargs: Any) -> Any:
    check_has_weights(model)
    model = fold.fold(model) if adapters_of(model) else model
    return writing.to_torch(documents(model), tensors(model, dequantized=True), **kwargs)
