"""A linear layer with a low-rank update (Hu et al., 2021)."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx
from jax.sharding import PartitionSpec

from easydel.formats.quantized import product
from easydel.layers.dropout import Dropout
from easydel.layers.init import FileForm
from easydel.layers.linear import Linear
from easydel.sharding.in_use import laid_out, spec_in_use
from easydel.utils.tree import value_of


@dataclasses.dataclass(frozen=True)
class Adapter:
    """One adapter's settings, with PEFT's meaning."""

    rank: int
    alpha: float
    dropout: float = 0.0
    use_rslora: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.use_rslora else self.rank)

    def resized(self, rank: int) -> "Adapter":
        """Another rank at the same scale."""
        return dataclasses.replace(self, rank=rank, alpha=self.scale * (math.sqrt(rank) if self.use_rslora else rank))


class LoraLinear(Linear):
    """`x @ kernel + scale · x @ lora_a @ lora_b`. The kernel keeps its path, so rules for it still match."""

    def __init__(self, base: Linear, adapter: Adapter, a: Any, b: Any) -> None:
        self.hold(base.kernel, base.bias, base.precision, base.fan_in_fan_out)
        self.adapter = adapter
        # `follows` is the dimension shared with the kernel, which is split as the kernel's is.
        self.lora_a: nnx.Variable = nnx.LoRAParam(a, follows=0)  # [in, rank]
        self.lora_b: nnx.Variable = nnx.LoRAParam(b, follows=1)  # [rank, out]
        self.lora_dropout = Dropout(adapter.dropout)

    def plain(self) -> Linear:
        return Linear.around(self.kernel, self.bias, self.precision, self.fan_in_fan_out)

    def file_forms(self) -> dict[str, FileForm]:
        factors = {"lora_a": FileForm("lora_A.weight", (1, 0)), "lora_b": FileForm("lora_B.weight", (1, 0))}
        return super().file_forms() | factors

    def __call__(self, x: jax.Array) -> jax.Array:
        a, b = value_of(self.lora_a), value_of(self.lora_b)
        if (spec := spec_in_use(self.kernel, x)) is not None:
            a, b = laid_out(a, PartitionSpec(spec[0], None)), laid_out(b, PartitionSpec(None, spec[1]))
        with jax.named_scope("lora"):
            low = product("...I,IR->...R", self.lora_dropout(x), a, self.precision)
            update = product("...R,RO->...O", self.adapter.scale * low, b, self.precision)
        return super().__call__(x) + update
