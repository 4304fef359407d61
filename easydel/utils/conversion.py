"""Turning what was typed, in a file or on a command line, into what a dataclass field's type asks for."""

import collections.abc
import contextlib
import dataclasses
import enum
import numbers
import pathlib
import re
import types
import typing
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin

from easydel.utils.config_files import Bare, parse_yaml
from easydel.utils.text import did_you_mean

_TRUE, _FALSE = ("true", "yes", "on", "t", "y", "1"), ("false", "no", "off", "f", "n", "0")
_NULL = ("", "~", "null", "Null", "NULL", "None")
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_SEQUENCES = (list, tuple, set, frozenset, collections.abc.Sequence)


def field_types(cls: Any) -> dict[str, Any]:
    """The type of each field that the constructor takes."""
    try:
        hints = typing.get_type_hints(cls)
    except NameError as error:
        raise TypeError(f"A type hint of {cls.__name__} can't be resolved ({error}). Define it at top level.") from None
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def required_fields(cls: Any) -> list[str]:
    fields = dataclasses.fields(cls)
    return [
        field.name for field in fields if field.init and field.default is field.default_factory is dataclasses.MISSING
    ]


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def is_sequence(kind: Any) -> bool:
    return (get_origin(kind) or kind) in _SEQUENCES


def choices_of(kind: Any) -> list[Any]:
    """What a Literal or an enum allows; nothing for other types."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return list(kind) if isinstance(kind, enum.EnumMeta) else []


def spelling(choice: Any) -> str:
    return str(choice.value if isinstance(choice, enum.Enum) else choice)


def by_field(values: Mapping[Any, Any], names: Iterable[str], allow_extra_keys: bool = False) -> dict[str, Any]:
    """The values under their fields' names. A key may have `-` for `_`."""
    names, found = list(names), {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in found:
            raise ValueError(f"{name!r} is set twice. Remove one.")
        if name in names:
            found[name] = value
        elif not allow_extra_keys:
            raise ValueError(f"{str(key)!r} is not a setting.{did_you_mean(name.lower(), names)}")
    return found


def instantiate(cls: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """The dataclass, from those of the values that are its own."""
    for name in required_fields(cls):
        if name not in values:
            raise ValueError(f"{prefix}{name} is required, and was not given.")
    kinds = field_types(cls)
    return cls(**{name: convert(values[name], kind, prefix + name) for name, kind in kinds.items() if name in values})


def convert(value: Any, kind: Any, name: str) -> Any:
    """`value` as a `kind`, or a `ValueError` that says what `name` takes."""
    kinds = alternatives(kind)
    others = [each for each in kinds if each is not type(None)]
    if len(others) < len(kinds):
        is_choice = any(value == spelling(choice) for each in others for choice in choices_of(each))
        if value is None or (isinstance(value, Bare) and value in _NULL and not is_choice):
            return None
    if len(others) == 1:
        return _convert(value, others[0], name)
    for each in sorted(others, key=lambda each: _preference(value, each)):
        with contextlib.suppress(ValueError):
            return _convert(value, each, name)
    raise ValueError(f"{name} must be {' or '.join(map(_describe, others))}, not {value!r}.")


def _preference(value: Any, kind: Any) -> int:
    """In a union a value keeps its own type, and unquoted text is a number or a flag before it is text."""
    return -1 if type(value) is kind else {int: 0, float: 1, bool: 3, str: 4}.get(kind, 5 if is_sequence(kind) else 2)


def _describe(kind: Any) -> str:
    if choices := choices_of(kind):
        return f"one of {', '.join(repr(spelling(choice)) for choice in choices)}"
    plain = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return "a list" if is_sequence(kind) else plain.get(kind, f"a {getattr(kind, '__name__', kind)}")


def _convert(value: Any, kind: Any, name: str) -> Any:
    origin, text = get_origin(kind) or kind, value.strip() if isinstance(value, str) else None
    if choices := choices_of(kind):
        return _choose(value, kind, choices, name)
    if kind is Any or not isinstance(origin, type):
        return _untyped(value)
    if value is None or (isinstance(value, Bare) and not value and kind is not str):
        raise ValueError(f"{name} has no value. Give it {_describe(kind)}, or leave it out.")
    if kind is bool:
        if str(value).strip().lower() in _TRUE + _FALSE:
            return str(value).strip().lower() in _TRUE
    elif kind in (int, float):
        if (number := _number(value if text is None else text, kind)) is not None:
            return number
    elif kind is str or issubclass(origin, pathlib.PurePath):
        if isinstance(value, str | pathlib.PurePath | numbers.Real) and not isinstance(value, bool):
            return kind(str(value))
    elif is_sequence(kind):
        return _sequence(value, kind, name)
    elif issubclass(origin, Mapping) or dataclasses.is_dataclass(origin):
        value = parse_yaml(text, name) if text else value
        if isinstance(value, Mapping) and dataclasses.is_dataclass(origin):
            return instantiate(origin, by_field(value, field_types(origin)), f"{name}.")
        if isinstance(value, Mapping):
            keys, items = get_args(kind) or (Any, Any)
            return {convert(k, keys, f"A key of {name}"): convert(v, items, f"{name}.{k}") for k, v in value.items()}
        if isinstance(value, origin):
            return value
    else:  # a type of the program's own, which may know how to read text
        with contextlib.suppress(ValueError, TypeError, ArithmeticError):
            return kind(str(value)) if isinstance(value, str) else value
    raise ValueError(f"{name} must be {_describe(kind)}, not {value!r}.")


def _number(value: Any, kind: type) -> int | float | None:
    if isinstance(value, str):
        if kind is float and re.fullmatch(r"[-+]?\.?(inf|infinity)", value.lower()):
            return float(value.replace(".", ""))
        value = Decimal(value) if _NUMBER.fullmatch(value) else None  # exact, so that 1e3 is whole and 2**63 survives
    if isinstance(value, bool) or not isinstance(value, Decimal | numbers.Real) or value != value:  # NaN
        return None
    try:
        return kind(value) if kind is float or kind(value) == value else None
    except (OverflowError, ValueError):
        return None


def _choose(value: Any, kind: Any, choices: list[Any], name: str) -> Any:
    text = spelling(value).strip()
    exact = [choice for choice in choices if spelling(choice) == text]
    loose = [c for c in choices if text.lower() in (spelling(c).lower(), getattr(c, "name", spelling(c)).lower())]
    if found := exact or loose:
        return found[0]
    if isinstance(kind, enum.EnumMeta):
        with contextlib.suppress(ValueError):
            return kind(value)  # it may know other spellings
    hint = did_you_mean(text.lower(), map(spelling, choices))
    raise ValueError(f"{name} must be {_describe(kind)}, not {value!r}.{hint}")


def _sequence(value: Any, kind: Any, name: str) -> Any:
    origin, kinds = get_origin(kind) or kind, get_args(kind) or (Any, ...)
    fixed = origin is tuple and kinds[-1] is not ...
    if isinstance(value, Bare) and value.startswith("[") and value.endswith("]"):
        value = parse_yaml(value, name)
    elif isinstance(value, str) and kinds[0] in (int, float):  # 1,-1,1,1 or (1, -1, 1, 1)
        value = [Bare(part) for part in re.split(r"[\s,]+", value.strip(" ()[],"))]
    if isinstance(value, Mapping):
        raise ValueError(f"{name} must be a list, not {value!r}.")
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if fixed and len(items) != len(kinds):
        raise ValueError(f"{name} must have {len(kinds)} items, not {len(items)}.")
    converted = [convert(item, kinds[index if fixed else 0], f"{name}[{index}]") for index, item in enumerate(items)]
    return converted if origin is collections.abc.Sequence else origin(converted)


def _untyped(value: Any) -> Any:
    """With no type to go by, unquoted text is read as YAML 1.2 reads it."""
    if type(value) is dict:
        return {_untyped(key): _untyped(item) for key, item in value.items()}
    if type(value) is list:
        return [_untyped(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if re.fullmatch(r"[-+]?[\d_]+", value) else float(value)
    return {"true": True, "false": False, "null": None, "~": None, "": None}.get(value.lower(), str(value))
