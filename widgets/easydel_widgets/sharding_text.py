"""Meshes and partition rules as a user types them."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from jax.sharding import PartitionSpec

from easydel.sharding.rules import Rule, Rules, as_rules, format_spec
from easydel_widgets.snippets import pattern_text

EXAMPLE = "q_proj/kernel -> P('fsdp', 'tp')"


def spell_mesh(dims: Iterable[int]) -> str:
    return ", ".join(map(str, dims))


def read_mesh(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[\s,x×]+", text.strip("()[], "))
    if not all(re.fullmatch(r"-?\d+", size) for size in sizes):
        raise ValueError(f"{text!r} is not a mesh. Give a size for each axis, such as 1, 4, 2, 1.")
    return tuple(map(int, sizes))


def spell_rules(rules: Any) -> str:
    return "\n".join(f"{pattern_text(pattern)} -> {format_spec(spec)}" for pattern, spec in as_rules(rules))


def read_rules(text: str) -> Rules:
    """A rule a line: `regex -> spec`. The spec may leave out `P(...)` and quotes. Nothing is evaluated."""
    rules: list[Rule] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        pattern, arrow, spec = line.rpartition("->")
        try:
            if not arrow:
                raise ValueError(f"a rule is a regex, an arrow and a spec, such as {EXAMPLE}")
            rules += as_rules([(pattern.strip(), _read_spec(spec.strip()))])
        except ValueError as error:
            raise ValueError(f"Line {number} of the rules: {error}") from None
    return tuple(rules)


def _read_spec(text: str) -> PartitionSpec:
    try:
        node = ast.parse(text, mode="eval").body
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("P", "PartitionSpec") and not node.keywords:
            return PartitionSpec(*map(_entry, node.args))
        return PartitionSpec(*map(_entry, node.elts if isinstance(node, ast.Tuple) else [node]))
    except SyntaxError:
        raise ValueError(f"{text!r} is not a spec, such as P('fsdp', None) or P(('fsdp', 'tp')).") from None


def _entry(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_axis, node.elts))
    return None if isinstance(node, ast.Constant) and node.value is None else _axis(node)


def _axis(node: ast.expr) -> str:
    name = node.id if isinstance(node, ast.Name) else getattr(node, "value", None)
    if not isinstance(name, str):
        raise SyntaxError
    return name
