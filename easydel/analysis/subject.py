"""The model that a report is about, from whatever names one."""

import os
from collections.abc import Mapping
from typing import Any

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.factory import registered_modules
from easydel.modules.auto.auto_modeling import AutoEasyDeLConfig
from easydel.utils.enums import TaskType


def as_model(model: Any) -> Any:
    """A model as it is. A Hub name, a folder or a config gives one with shapes only; no weights are fetched."""
    if isinstance(model, EasyDeLBaseModule):
        return model
    if isinstance(model, str | os.PathLike):
        config = AutoEasyDeLConfig.from_pretrained(model)
    elif isinstance(model, EasyDeLBaseConfig | Mapping) or hasattr(model, "model_type"):
        config = AutoEasyDeLConfig.from_dict(model)
    else:
        raise TypeError(f"Expected a model, a config, a Hub name or a folder, not {type(model).__name__}.")
    modules = registered_modules()
    return next(
        modules[task, config.model_type] for task in TaskType if (task, config.model_type) in modules
    ).lazy_init(config)
