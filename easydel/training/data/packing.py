"""Which examples share a row, and how wide rows are."""

import bisect
import collections

import numpy as np

_MOST_WIDTHS = 3
_LEAST_SAVING = 0.2  # of an epoch's tokens, for which another width is worth its compile
_LEAST_BATCHES = 8  # an epoch, likewise


def pack_in_order(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    rows: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths.tolist()):
        if length > room:
            rows.append([])
            room = capacity
        rows[-1].append(index)
        room -= length
    return rows


def pack_tightly(lengths: np.ndarray, capacity: int, order: np.ndarray) -> list[list[int]]:
    """Longest first, each into the fullest row that has room. `order` breaks ties."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys of `by_room` that have rows, sorted
    for index in order[np.argsort(-lengths[order], kind="stable")].tolist():
        length = int(lengths[index])
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            room = capacity
            rows.append(row := [])
        else:
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        row.append(index)
        if not by_room[room - length]:
            bisect.insort(rooms, room - length)
        by_room[room - length].append(row)
    return rows


def round_width(length: int, max_length: int) -> int:
    """A power of two from 16 to 128, then a multiple of 128, which is what accelerators tile by."""
    width = max(16, 1 << (length - 1).bit_length()) if length <= 128 else -(-length // 128) * 128
    return min(width, max_length)


def choose_widths(needs: list[int], longest: int, max_length: int) -> tuple[int, ...]:
    """One width that holds the longest row, and narrower ones only where batches with these `needs` repay them."""
    rounded = np.array([round_width(need, max_length) for need in needs])
    widths = [round_width(longest, max_length)]
    padded = np.full(len(needs), widths[0])
    while len(widths) < _MOST_WIDTHS:
        options = [
            (width, np.where(rounded <= width, np.minimum(padded, width), padded)) for width in np.unique(rounded)
        ]
        options = [option for option in options if (option[1] < padded).sum() >= _LEAST_BATCHES]
        best = min(options, key=lambda option: option[1].sum(), default=None)
        if best is None or best[1].sum() > (1 - _LEAST_SAVING) * padded.sum():
            break
        widths.append(int(best[0]))
        padded = best[1]
    return tuple(sorted(widths))
