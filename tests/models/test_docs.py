"""The pages on model families stay true."""

import re
import runpy
from pathlib import Path

import torch

import easydel as ed
from easydel.infra import factory

ROOT = Path(__file__).parents[2]


def test_the_table_of_families_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "model_table.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["updated"](page), "Run python scripts/model_table.py"
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    assert not [name for names in script["REAL"].values() for name in names if f'"{name}"' not in tests]


def test_the_example_adds_a_family_from_outside(monkeypatch):
    monkeypatch.setattr(factory, "_modules", factory.registered_modules())
    monkeypatch.setattr(factory, "_configs", dict(factory._configs))
    torch.manual_seed(0)
    page, names = (ROOT / "docs" / "adding-a-family.md").read_text(encoding="utf-8"), {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)  # it compares with transformers itself
    assert type(names["model"].to_torch()) is type(names["reference"])
    assert ed.plan(names["model"]).num_parameters == names["reference"].num_parameters()
