"""Spending bytes where they lower a cost most. `sizes` and `costs` are [layers, options]."""

import re
from collections.abc import Iterator

import numpy as np


def upgrades(sizes: np.ndarray, costs: np.ndarray, budget: float = np.inf) -> Iterator[np.ndarray]:
    """Each layer's option: first the smallest, then after each step that gains most for a byte and still fits."""
    layers = np.arange(len(sizes))
    chosen = np.lexsort((costs, sizes))[:, 0]
    while True:
        yield chosen.copy()
        extra, gain = sizes - sizes[layers, chosen, None], costs[layers, chosen, None] - costs
        useful = (gain > 0) & (extra <= budget - sizes[layers, chosen].sum())
        if not useful.any():
            return
        worth = np.where(useful, gain / np.maximum(extra, 1), -1)
        layer, option = np.unravel_index(worth.argmax(), worth.shape)
        chosen[layer] = option


def parse_bytes(text: str) -> int:
    """`150 MiB` or `4GB`. A bare number is refused: it could mean either."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size. Write it with a unit, like 150 MiB or 4 GB.")
    number, prefix, binary = found.groups()
    unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(float(number) * unit)
