import ast
import importlib
from pathlib import Path

import pytest

import easydel

ROOT = Path(easydel.__file__).parent
ORDER = [
    *("utils", "sharding", "formats", "layers", "quantization", "lora", "checkpoints", "transform", "generation"),
    *("infra", "modules", "training", "analysis", "cli", "widgets", "__main__", "__init__"),
]


def imports(node):
    """What a file imports when it runs. Names under `if TYPE_CHECKING:` are for editors, or exported lazily."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def test_a_package_imports_only_those_before_it():
    backward = []
    for file in ROOT.rglob("*.py"):
        level = ORDER.index(file.relative_to(ROOT).parts[0].removesuffix(".py"))
        for name in imports(ast.parse(file.read_text(encoding="utf-8"))):
            top, package, *_ = [*name.split("."), ""]
            if top == "easydel" and package in ORDER and ORDER.index(package) > level:
                backward.append(f"{file.relative_to(ROOT)} imports {name}")
    assert not backward


@pytest.mark.parametrize("package", ["easydel", "easydel.utils", "easydel.widgets"])
def test_every_lazy_name_exists(package):
    module = importlib.import_module(package)
    assert all(callable(getattr(module, name)) for name in module.__all__)
    assert set(module.__all__) <= set(dir(module))
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = module.nothing
