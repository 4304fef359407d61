"""The config of a family with rotary embeddings, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.layers.rotary import Rope
from easydel.utils.frozen import thaw


class RotaryConfig(EasyDeLBaseConfig):
    """Version 4 writes `rope_theta` and `rope_scaling`; version 5 puts both in `rope_parameters`."""

    max_position_embeddings: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: Mapping[str, Any] | None = None

    def check(self) -> None:
        self.ropes  # noqa: B018  (building them refuses a scaling that isn't supported)

    @property
    def rotary_size(self) -> int:
        """How many of each head's features turn."""
        return self.head_size

    @property
    def rope(self) -> Rope:
        scaling = dict(self.rope_scaling or {})
        if scaling and (trained := self.extras.get("original_max_position_embeddings")):
            scaling["original_max_position_embeddings"] = trained  # where Phi-3 and its converts keep it
        return Rope.from_scaling(self.rotary_size, self.rope_theta, self.max_position_embeddings, scaling)

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def rope_parameters(self) -> dict[str, Any]:
        return thaw({**(self.rope_scaling or {}), "rope_type": self.rope.rope_type, "rope_theta": self.rope_theta})

    @classmethod
    def respell(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = super().respell(settings)
        newer = settings.pop("rope_parameters", None)
        if not (scaling := dict(settings.get("rope_scaling") or newer or {})):
            return settings
        for name in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
            settings[name] = scaling.pop(name)
        kind = scaling.setdefault("rope_type", scaling.pop("type", "default"))
        return settings | {"rope_scaling": None if kind == "default" else scaling}

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"rope_parameters": self.rope_parameters}
