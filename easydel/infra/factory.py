"""The registry: which config and module classes serve a `model_type`."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, TypeVar

from easydel.utils.enums import TaskType
from easydel.utils.errors import UnsupportedError
from easydel.utils.text import did_you_mean

__all__ = ["TaskType", "config_class", "module_class", "register_config", "register_module", "registered_modules"]

C = TypeVar("C", bound=type)

_configs: dict[str, Any] = {}
_modules: dict[tuple[TaskType, str], Any] = {}


def register_config(config_type: str) -> Callable[[C], C]:
    """Decorate the config class that reads a `config.json` of this `model_type`."""

    def register(cls: Any) -> Any:
        _register_built_ins(unless_among_them=cls)
        cls.model_type = config_type
        _configs[config_type] = cls
        return cls

    return register


def register_module(task_type: TaskType | str, config: Any, model_type: str | None = None) -> Callable[[C], C]:
    """Decorate the module that does this task for a config class. A later registration replaces an earlier one."""
    task, name = TaskType(task_type), model_type or config.model_type
    if not name:
        raise ValueError(f"{config.__name__} has no model_type. Decorate it with register_config, or pass model_type=.")

    def register(cls: Any) -> Any:
        _register_built_ins(unless_among_them=cls)
        if name not in _configs:
            register_config(name)(config)
        cls.config_class, cls.model_task = config, task
        _modules[task, name] = cls
        return cls

    return register


def _register_built_ins(unless_among_them: type = object) -> None:
    """Families register as they are imported. Ours go first, so that a user's can replace one."""
    if not unless_among_them.__module__.startswith("easydel."):
        importlib.import_module("easydel.modules.families")


def _register_family(model_type: Any) -> None:
    """Import just the file of that name, since importing every family would delay the first result."""
    name = f"easydel.modules.{model_type}"
    if isinstance(model_type, str) and model_type.isidentifier() and importlib.util.find_spec(name):
        importlib.import_module(name)


def registered_modules() -> dict[tuple[TaskType, str], Any]:
    """Every module class, by task and `model_type`."""
    _register_built_ins()
    return dict(_modules)


def config_class(model_type: Any) -> Any:
    _register_family(model_type)
    if not isinstance(model_type, str) or model_type not in _configs:
        _register_built_ins()
    if not isinstance(model_type, str) or model_type not in _configs:
        raise UnsupportedError(
            f"The model_type {model_type!r} is not supported.{did_you_mean(str(model_type), _configs)} Supported: "
            f"{', '.join(sorted(_configs))}. A repository's own code is never run; add a family with register_module."
        )
    return _configs[model_type]


def module_class(task: TaskType, model_type: str) -> Any:
    _register_family(model_type)
    modules = _modules if (task, model_type) in _modules else registered_modules()
    if (task, model_type) not in modules:
        others = ", ".join(other for other, name in modules if name == model_type)
        able = ", ".join(sorted(name for other, name in modules if other == task))
        raise UnsupportedError(
            f"{model_type!r} has no model for the task {task.value!r}, only for: {others}. These have one: {able}."
        )
    return modules[task, model_type]
