"""Paths into a model, such as `("model", "layers", 0, "mlp", "up_proj", "kernel")`, and patterns over them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

TreePath = tuple[str | int, ...]
Pattern = str | re.Pattern[str]


def as_path(key: str | int | Iterable[str | int]) -> TreePath:
    """Read a tuple, or a string joined by `/` or `.`; a layer may be `0` or `"0"`."""
    parts = re.split(r"[/.]", str(key)) if isinstance(key, str | int) else key
    return tuple(int(part) if isinstance(part, str) and part.isdecimal() else part for part in parts)


def join(path: TreePath, separator: str = "/") -> str:
    return separator.join(map(str, path))


def fold(path: TreePath) -> str:
    """The path with `*` for each index, so that repeated layers share one name."""
    return join(tuple("*" if isinstance(part, int) else part for part in path))


def compile_pattern(pattern: Pattern) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None


def matches(pattern: Pattern, path: TreePath) -> bool:
    """Search the path in both of its spellings."""
    search = compile_pattern(pattern).search
    return bool(search(join(path)) or search(join(path, ".")))


def flatten(tree: Mapping[Any, Any]) -> dict[TreePath, Any]:
    """Nested dicts as `{path: leaf}`. Keys that are already paths are taken as such."""
    flat: dict[TreePath, Any] = {}
    for key, value in tree.items():
        below = flatten(value) if isinstance(value, Mapping) else {(): value}
        flat |= {as_path(key) + path: leaf for path, leaf in below.items()}
    return flat


def nest(flat: Mapping[TreePath, Any]) -> dict[Any, Any]:
    """Undo `flatten`."""
    tree: dict[Any, Any] = {}
    for (*parents, name), leaf in flat.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return tree
