"""The config of a model that is made of other models."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from easydel.infra.base_config import RUN_SETTINGS, EasyDeLBaseConfig
from easydel.utils.frozen import thaw

PARTS = ("text_config", "vision_config")


class CompositeConfig(EasyDeLBaseConfig):
    """Each part may be given as a config or a dict. It is held as a config, with the run settings of the whole."""

    text_config: Any = None
    vision_config: Any = None

    @classmethod
    def part_class(cls, name: str, model_type: str | None) -> type[EasyDeLBaseConfig]:
        """The class that reads the part called `name`, whose dict names this `model_type`."""
        raise NotImplementedError

    def _normalised(self) -> dict[str, Any]:
        settings = vars(self) | super()._normalised()
        for name in PARTS:
            given = getattr(type(self), name) if settings[name] is None else settings[name]
            part = given.to_dict() if hasattr(given, "to_dict") else thaw(given or {})
            if not isinstance(part, dict):
                raise ValueError(f"The config's {name} must be a config or a dict, not {part!r}.")
            kind = self.part_class(name, part.get("model_type"))
            config = given if isinstance(given, kind) else kind.from_dict(part)
            settings[name] = dataclasses.replace(config, **{setting: settings[setting] for setting in RUN_SETTINGS})
        return settings

    def __getattr__(self, name: str) -> Any:
        """Sizes such as `vocab_size` are the text model's, whatever stale copy the file has at its top level."""
        text = vars(self).get("text_config")
        borrowed = isinstance(text, EasyDeLBaseConfig) and name not in text.extras and hasattr(text, name)
        return getattr(text, name) if borrowed and not name.startswith("_") else super().__getattr__(name)

    @property
    def learned_positions(self) -> int | None:
        return self.text_config.learned_positions

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {name: getattr(self, name).to_dict() for name in PARTS}

    def replace(self, **changes: Any) -> Self:
        """A dict for a part changes only the settings that it names."""
        for name in PARTS:
            if isinstance(changes.get(name), Mapping):
                changes[name] = getattr(self, name).replace(**changes[name])
        return super().replace(**changes)
