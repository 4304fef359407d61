"""Python source for a view's `.code`. Values are written as literals, so a user's text stays text."""

import enum
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec

from easydel.sharding.rules import format_spec

WIDTH = 100
IMPORT_P = "from jax.sharding import PartitionSpec as P"


class Source(str):
    """An expression to write as it stands, such as a variable's name."""


def pattern_text(pattern: str | re.Pattern[str]) -> str:
    """A regex as text, with a compiled one's flags written into it."""
    if isinstance(pattern, str):
        return pattern
    extra = pattern.flags & ~re.compile(pattern.pattern).flags
    letters = "".join(letter for letter in "aimsx" if extra & getattr(re, letter.upper()))
    return f"(?{letters}){pattern.pattern}" if letters else pattern.pattern


def literal(value: Any, indent: str = "") -> str:
    """Source that gives `value`, with an item a line where it is long. Specs are spelt `P(...)`."""
    if isinstance(value, Source):
        return value
    if isinstance(value, PartitionSpec):
        return format_spec(value)
    if isinstance(value, enum.Enum):
        return literal(value.value)
    if isinstance(value, re.Pattern):
        return literal(pattern_text(value))
    if isinstance(value, np.generic):
        return literal(value.item())
    inner = indent + "    "
    if isinstance(value, Mapping):
        return _enclose("{", [f"{literal(key)}: {literal(item, inner)}" for key, item in value.items()], "}", indent)
    if isinstance(value, list):
        return _enclose("[", [literal(item, inner) for item in value], "]", indent)
    if isinstance(value, tuple):
        items = [literal(item, inner) for item in value]
        return f"({items[0]},)" if len(items) == 1 else _enclose("(", items, ")", indent)
    text = repr(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and text[0] == "'" and '"' not in text else text


def call(function: str, *args: Any, **kwargs: Any) -> str:
    """`call("model = model.quantize", "nf4", block_size=64)`. Keywords that are None are left out."""
    given = [f"{name}={literal(value, '    ')}" for name, value in kwargs.items() if value is not None]
    return _enclose(f"{function}(", [*(literal(value, "    ") for value in args), *given], ")", "")


def _enclose(opening: str, items: list[str], closing: str, indent: str) -> str:
    flat = opening + ", ".join(items) + closing
    if len(indent) + len(flat) <= WIDTH and "\n" not in flat:
        return flat
    return opening + "".join(f"\n{indent}    {item}," for item in items) + f"\n{indent}{closing}"
