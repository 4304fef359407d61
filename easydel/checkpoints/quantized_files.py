"""Quantized weights in a model's files.

Ours are listed in the config's `quantization_config`. A weight's codes are stored under its usual key, as one column
of bytes: a reader that doesn't know the format then stops at the shape, where it would fill a missing key at random.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from easydel.checkpoints import bitsandbytes_files
from easydel.checkpoints.stored import Stored
from easydel.formats.quantized import Format, QuantizedArray, quantize_array
from easydel.utils.errors import CheckpointError, UnsupportedError

FORMAT_VERSION = 1

Tensors = dict[str, Stored]


def describe(weights: Mapping[str, QuantizedArray]) -> dict[str, Any]:
    """The `quantization_config` for these weights, by key and in the file's axis order."""
    tensors = {
        key: {"method": w.method.value, "block_size": w.block_size, "shape": list(w.shape), "axis": w.axis}
        for key, w in weights.items()
    }
    return {"quant_method": "easydel", "format_version": FORMAT_VERSION, "tensors": tensors}


def as_tensors(key: str, weight: QuantizedArray) -> Iterator[tuple[str, np.ndarray]]:
    yield key, np.ascontiguousarray(weight.codes).view(np.uint8).reshape(-1, 1)
    yield f"{key}.scales", np.ascontiguousarray(weight.scales)


def unpacker(settings: Mapping[str, Any] | None, origin: str) -> Callable[[Tensors], Tensors]:
    """A function that joins each quantized weight's tensors into one `Stored`, which reads as a `QuantizedArray`.

    A format that can't be read without loss is refused here, before any weights are downloaded.
    """
    if not settings:
        return dict
    method = settings.get("quant_method")
    if method == "bitsandbytes" or (method is None and settings.keys() & {"load_in_4bit", "load_in_8bit"}):
        return bitsandbytes_files.unpacker(settings, origin)
    if method != "easydel":
        raise UnsupportedError(
            f"{origin} is quantized with quant_method={method!r}, which is not supported. Load the original model, "
            "with quantization_method='nf4' or '8bit'."
        )
    if settings.get("format_version") != FORMAT_VERSION:
        raise UnsupportedError(
            f"{origin} has quantization format {settings.get('format_version')!r}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade easydel-workbench."
        )
    return functools.partial(_unpack_ours, settings["tensors"], origin)


def _unpack_ours(listed: Mapping[str, Any], origin: str, tensors: Tensors) -> Tensors:
    tensors = dict(tensors)
    for key, about in listed.items():
        shape, format = tuple(about["shape"]), Format(about["method"], about["block_size"])
        parts = quantize_array(jax.ShapeDtypeStruct(shape, np.float32), format, about["axis"])
        codes, scales = tensors.get(key), tensors.pop(f"{key}.scales", None)
        if not (codes and scales and codes.shape == (parts.codes.size, 1) and scales.shape == parts.scales.shape):
            raise CheckpointError(
                f"{key} in {origin} lacks the codes and scales of a {format} weight of shape {shape}."
            )
        tensors[key] = Stored(shape, functools.partial(_read_ours, parts, codes, scales), format)
        if codes.unread and scales.unread and codes.unread.dtype.itemsize == 1:
            unread = QuantizedArray(
                codes.unread.viewed(parts.codes.shape, parts.codes.dtype), scales.unread, format, shape, parts.axis
            )
            tensors[key] = dataclasses.replace(tensors[key], unread=unread)
    return tensors


def _read_ours(parts: QuantizedArray, codes: Stored, scales: Stored) -> QuantizedArray:
    values = codes.read().view(parts.codes.dtype).reshape(parts.codes.shape)
    return QuantizedArray(values, scales.read(), parts.format, parts.shape, parts.axis)
