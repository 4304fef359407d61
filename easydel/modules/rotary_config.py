"""The config of a family with rotary embeddings, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any, ClassVar

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.layers.rotary import Rope
from easydel.utils.errors import UnsupportedError
from easydel.utils.frozen import thaw

_MOVED = {"rope_theta", "partial_rotary_factor"}  # at the top in version 4, and in `rope_parameters` in version 5


class RotaryConfig(EasyDeLBaseConfig):
    """Version 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`."""

    scaling_key: ClassVar[str] = "rope_type"  # for some families, version 4 accepts only the older name, "type"

    max_position_embeddings: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: Mapping[str, Any] | None = None

    def check(self) -> None:
        for name, neutral in self.refused.items():  # a relative may refuse a field that it inherits
            if vars(self).get(name, neutral) != neutral:
                raise UnsupportedError(f"{self.model_type} does not support {name}={getattr(self, name)!r}.")
        if not 0 < self.rotary_size <= self.head_size:
            raise ValueError("The config's partial_rotary_factor must be above 0 and at most 1.")
        self.ropes  # noqa: B018  (building them refuses a scaling that isn't supported)

    @property
    def rotary_size(self) -> int:
        """How many of each head's features turn."""
        return int(self.head_size * vars(self).get("partial_rotary_factor", 1))

    @property
    def rope(self) -> Rope:
        scaling = dict(self.rope_scaling or {})
        if scaling and (trained := getattr(self, "original_max_position_embeddings", None)):
            scaling["original_max_position_embeddings"] = trained  # where Phi-3 and its converts keep it
        return Rope.from_scaling(self.rotary_size, self.rope_theta, self.max_position_embeddings, scaling)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        shared = {name: value for name, value in vars(self).items() if name in _MOVED}
        return thaw({**(self.rope_scaling or {}), "rope_type": self.rope.rope_type, **shared})

    @classmethod
    def respell(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = super().respell(settings)
        newer = settings.pop("rope_parameters", None)
        if not (scaling := dict(settings.get("rope_scaling") or newer or {})):
            return settings
        for name in scaling.keys() & _MOVED:
            settings[name] = scaling.pop(name)
        kind = scaling.setdefault("rope_type", scaling.pop("type", "default"))
        return settings | {"rope_scaling": None if kind == "default" else scaling}

    def to_dict(self) -> dict[str, Any]:
        document = super().to_dict() | {"rope_parameters": self.rope_parameters}
        if "rope_type" in (scaling := document["rope_scaling"] or {}):
            scaling[self.scaling_key] = scaling.pop("rope_type")
        return document
