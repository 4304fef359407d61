"""Rounding each of a model's weights on trial. Results are kept, since a view asks again at each change."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from easydel.analysis.sensitivity import Progress, Sensitivity, mean_kl, sensitivities
from easydel.formats.quantized import NF4_LEVELS, Format, QuantizedArray, quantize_array
from easydel.quantization.apply import dequantize_like, input_axis, quantize_weight
from easydel.quantization.samples import split_batch
from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.placement import to_host
from easydel.utils import tree
from easydel.utils.paths import TreePath

BINS = 101

Mix = Mapping[TreePath, Format | None]  # None leaves a weight as it is
Watch = Callable[[str], contextlib.AbstractContextManager[Progress]]


def unwatched(label: str) -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(lambda done, total: None)


class Profile(NamedTuple):
    """One weight as its format sees it. The histogram and levels are in units of each block's largest magnitude."""

    edges: np.ndarray
    shares: np.ndarray  # of the values, in each bin
    levels: np.ndarray
    input_peaks: np.ndarray  # each input's largest magnitude, over the weight's root mean square
    output_peaks: np.ndarray


class Study:
    """One model, and optionally one batch. Without weights, it knows sizes alone."""

    def __init__(self, model: Any, batch: Any = None, watch: Watch = unwatched) -> None:
        self.model, self.values, self.watch = model, tree.values(model), watch
        self.has_weights = not tree.is_abstract(list(self.values.values()))
        self.original_bytes = tree.nbytes(list(self.values.values()))
        if batch is not None and not self.has_weights:
            raise ValueError("Comparing outputs needs a model with weights, as from_pretrained gives.")
        # A row at a time: each gives the estimate an independent draw, and the logits stay small.
        self.parts = [] if batch is None else split_batch(model, batch, "batch", tokens=1)
        self._sensitivities: dict[TreePath, Sensitivity] = {}
        self._errors: dict[tuple[TreePath, Format], tuple[float, float]] = {}
        self._kls: dict[frozenset[Any], float] = {}

    def size(self, path: TreePath, format: Format | None) -> int:
        value = self.values[path]
        if format is None:
            return tree.nbytes(value)
        return quantize_array(jax.ShapeDtypeStruct(value.shape, value.dtype), format, input_axis(path)).nbytes

    @no_ambient_mesh()
    def errors(self, trials: Sequence[tuple[TreePath, Format | None]]) -> np.ndarray:
        """For each weight and format: the relative error, and the estimated KL (NaN without a batch)."""
        if not self.has_weights:
            return np.full((len(trials), 2), math.nan)
        new = [(path, format) for path, format in trials if format and (path, format) not in self._errors]
        unknown = list(dict.fromkeys(path for path, _ in new if path not in self._sensitivities))
        if self.parts and unknown:
            with self.watch("Weighing layers on the text") as progress:
                self._sensitivities |= sensitivities(self.model, unknown, self.parts, progress)
        with self.watch("Rounding weights") as progress:
            for done, (path, format) in enumerate(new, 1):
                value = self.values[path]
                found = _errors(value, quantize_weight(path, value, format), self._sensitivities.get(path))
                self._errors[path, format] = float(found[0]), float(found[1])
                progress(done, len(new))
        exact = 0.0, 0.0 if self.parts else math.nan
        return np.array([self._errors[path, format] if format else exact for path, format in trials])

    @no_ambient_mesh()
    def kl(self, mix: Mix) -> float | None:
        """Measured with plain arrays of the rounded values, so that no mix needs a compile of its own."""
        if not self.parts:
            return None
        key = frozenset(mix.items())
        if key not in self._kls:
            with self.watch("Comparing outputs"):
                rounded = {
                    path: dequantize_like(quantize_weight(path, self.values[path], format), self.values[path])
                    for path, format in mix.items()
                    if format
                }
                self._kls[key] = mean_kl(self.model, tree.with_values(self.model, rounded), self.parts)
        return self._kls[key]

    def profile(self, path: TreePath, format: Format | None) -> Profile:
        """A weight that stays as it is has no levels, and is scaled by output channel."""
        weight = np.moveaxis(to_host(self.values[path]).astype(np.float32), input_axis(path), 0)
        weight = weight.reshape(len(weight), -1)
        size = format.blocks(len(weight))[1] if format else len(weight)
        magnitudes, rms = np.abs(weight), np.sqrt(np.mean(weight**2, dtype=np.float64)) or 1
        largest = np.maximum.reduceat(magnitudes, np.arange(0, len(weight), size)).repeat(size, 0)[: len(weight)]
        counts, edges = np.histogram(weight / np.where(largest == 0, 1, largest), BINS, (-1, 1))
        levels = np.zeros(0) if format is None else NF4_LEVELS if format.block_size else np.linspace(-1, 1, 255)
        return Profile(edges, counts / weight.size, levels, magnitudes.max(1) / rms, magnitudes.max(0) / rms)


@jax.jit
def _errors(weight: jax.Array, quantized: QuantizedArray, sensitivity: Sensitivity | None) -> tuple[Any, Any]:
    weight = weight.astype(jnp.float32)
    squares, whole = ((quantized.dequantize() - weight) ** 2).reshape(-1, weight.shape[-1]), jnp.sum(weight**2)
    dot = functools.partial(jnp.matmul, precision="highest")
    kl = math.nan if sensitivity is None else dot(dot(sensitivity.rows, squares), sensitivity.columns)
    return jnp.sqrt(squares.sum() / jnp.where(whole == 0, 1, whole)), kl
