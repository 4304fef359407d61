"""The model that is being planned, and the forms that quantization and LoRA give it. It holds no weights."""

import collections
import copy
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

from easydel.analysis.anatomy import Anatomy
from easydel.analysis.job import Job
from easydel.analysis.presets import find_preset
from easydel.analysis.subject import as_model
from easydel.checkpoints.peft_format import ADAPTER_CONFIG
from easydel.formats.quantized import QuantizedArray
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.layers.pieces import Packed
from easydel.layers.stack import Stack
from easydel.modules.auto.auto_modeling import BaseAutoEasyModel
from easydel.modules.decoder import CausalLM
from easydel.utils.errors import warn
from easydel.utils.frozen import freeze


class Blueprint:
    """What `plan` makes of its first argument. It remembers its work, so that planning again is quick."""

    def __init__(self, model: Any) -> None:
        named = isinstance(model, str | os.PathLike)
        self.loaded = isinstance(model, EasyDeLBaseModule)
        self.preset = find_preset(model) if isinstance(model, str) and not os.path.isdir(model) else None
        self.source: str | None = self.preset.repo if self.preset else os.fspath(model) if named else None
        # A preset's layers are all alike, so one stands for them; building 126 would take most of a second.
        self.sample = _shapes(as_model(self.preset._replace(layers=1).config if self.preset else model))
        self.name = os.fspath(model) if named else type(self.sample).__name__
        self.generates = isinstance(self.sample, CausalLM)
        self._repeats = self.preset.layers if self.preset else 1
        self._anatomies: dict[Any, Anatomy] = {}
        self._caches: dict[Any, list[tuple[Any, int]]] = {}
        if self.source and os.path.isfile(os.path.join(self.source, ADAPTER_CONFIG)):
            warn(f"The adapter in {self.source} is not counted. Load the model, and plan that.")

        tensors = Anatomy(self.sample, self._repeats).tensors
        adapters = [tensor for tensor in tensors if tensor.kernel]
        self.adapted = bool(adapters)
        self.quantized = any(isinstance(tensor.value, QuantizedArray) for tensor in tensors)
        self.num_parameters = sum(tensor.size * tensor.count for tensor in tensors if tensor not in adapters)

    @functools.cached_property
    def whole(self) -> Any:
        """The model with every layer."""
        return _shapes(as_model(self.preset.config)) if self.preset else self.sample

    @property
    def auto_class(self) -> str:
        """The name of the class whose `from_pretrained` loads such a model."""
        return next(
            cls.__name__ for cls in BaseAutoEasyModel.__subclasses__() if cls.model_task == self.sample.model_task
        )

    def with_rules(self, partition_rules: Any) -> "Blueprint":
        """The same model under these rules, which may tell one layer from another."""
        ruled = copy.copy(self)
        ruled.sample = ruled.whole = self.whole.with_config(partition_rules=partition_rules)
        ruled._repeats, ruled._anatomies, ruled._caches = 1, {}, {}
        return ruled

    def anatomy(self, job: Job) -> Anatomy:
        key = freeze([job.param_dtype, job.quantize_kwargs, job.lora_kwargs])
        if key not in self._anatomies:
            # A pattern or a recipe may tell one layer from another.
            alike = not (job.quantization_pattern or job.quantization_recipe or job.lora_pattern or job.lora_options)
            model, repeats = (self.sample, self._repeats) if alike else (self.whole, 1)
            self._anatomies = dict(list(self._anatomies.items())[-15:])
            self._anatomies[key] = Anatomy(prepare(model, job), repeats)
        return self._anatomies[key]

    def cache_row(self, job: Job) -> list[tuple[Any, int]]:
        """The shape of each distinct array in the cache of a batch of one, and how many there are."""
        if job.trains or not self.generates:
            return []
        key = job.dtype, job.cache_slots
        if key not in self._caches:
            stack = Stack.of(self.sample.with_compute_dtype(job.dtype))
            kinds = collections.Counter(block.structure for block in stack.blocks)
            blocks = {block.structure: block for block in stack.blocks}
            self._caches[key] = [
                (array, count * self._repeats)
                for kind, count in kinds.items()
                for array in jax.tree.leaves(_cache_of(stack, blocks[kind], job.cache_slots))
            ]
        return self._caches[key]


def prepare(model: Any, job: Job) -> Any:
    """What the job's code does to the model's weights, done to its shapes."""
    model = model if model.param_dtype == job.param_dtype else model.to_dtype(job.param_dtype)
    if job.quantize_kwargs:
        model = model.quantize(**job.quantize_kwargs, verbose=False)
    return model.apply_lora_to_layers(**job.lora_kwargs) if job.lora_kwargs else model


def _shapes(model: Any) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), model)


def _cache_of(stack: Stack, block: Packed, slots: int) -> Any:
    def start(stack: Stack) -> Any:
        return stack.run({"input_ids": jnp.zeros((1, 1), jnp.int32)}, capacity=slots).cache.layers  # type: ignore[union-attr]

    return jax.eval_shape(start, Stack(stack.shell, (block,), stack.checkpointing))[0]
