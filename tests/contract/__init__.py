"""The table behind tests/models/test_contract.py. Each file here has a list named `CASES`; see `case.py`."""

import importlib
import pkgutil


def all_cases():
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return [case for name in names for case in getattr(importlib.import_module(f"{__name__}.{name}"), "CASES", ())]
