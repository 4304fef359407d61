"""Numbers and lists as messages and tables spell them."""

import difflib
from collections.abc import Iterable


def format_bytes(size: float) -> str:
    """`1536` gives `1.5 KiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_count(count: float) -> str:
    """`134_515_008` gives `134.5M`."""
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if count >= limit:
            return f"{count / limit:.1f}{suffix}"
    return f"{count:.0f}"


def format_shape(shape: Iterable[int]) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
