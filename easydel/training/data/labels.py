"""A classifier's label, as people write one: a class's name or number, a score, or a list of either."""

import json
from typing import Any

import numpy as np

from easydel.training.data.rows import Row, plain
from easydel.utils.text import did_you_mean, some


def read_label(row: Row, config: Any) -> np.ndarray:
    """A class number, or else a real number for each of the model's labels."""
    value = next((row.get(name) for name in ("label", "labels") if row.get(name) is not None), "")
    classes, count = {str(name): index for index, name in (config.id2label or {}).items()}, config.num_labels
    if isinstance(value, str):
        value = _parse(row, value.strip(), classes)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        chosen = [_class_number(row, name.strip(), classes) for name in value]
        value = np.isin(np.arange(count), chosen)
    try:
        label = np.asarray(plain(value), np.float64).squeeze()
    except (TypeError, ValueError):
        raise row.error(f"the label must be a name, a number or a list of either, not {value!r:.60}.") from None
    if not np.isfinite(label).all():
        raise row.error("the label is not a finite number.")

    problem = config.problem_type or ("regression" if count == 1 else "multi" if label.ndim else "single")
    if problem.startswith("single"):
        if label.ndim or label % 1 or not 0 <= label < count:
            raise row.error(
                f"the label must be a class from 0 to {count - 1}, not {value!r:.60}. Load the model with num_labels= "
                "for another number of classes, or with num_labels=1 for a score."
            )
        return label.astype(np.int32)
    if label.size != count or (problem.startswith("multi") and ((label < 0) | (label > 1)).any()):
        each = "number(s)" if problem == "regression" else "numbers from 0 to 1, or a list of class names"
        raise row.error(f"the label must be {count} {each}, not {value!r:.60}.")
    return label.astype(np.float32).reshape(count)


def _parse(row: Row, cell: str, classes: dict[str, int]) -> Any:
    """A table's cell. A class's name wins, even where it looks like a number."""
    if not cell:
        raise row.error("'label' is empty or missing. Fill it in or remove the row.")
    if cell.startswith("[") and cell not in classes:
        return Row(row.where, {"label": cell}).nested("label")
    try:
        return classes[cell] if cell in classes else float(json.loads(cell.lower()) if cell.isalpha() else cell)
    except (TypeError, ValueError):
        return _class_number(row, cell, classes)


def _class_number(row: Row, name: str, classes: dict[str, int]) -> int:
    matches = [index for known, index in classes.items() if known.casefold() == name.casefold()]
    if name not in classes and len(matches) != 1:
        raise row.error(
            f"the label {name!r} is not one of the model's: {some(classes, 8) or 'it has no names'}."
            f"{did_you_mean(name, classes)} Name them on loading, as in id2label={{0: 'no', 1: 'yes'}}."
        )
    return classes.get(name, matches[0])
