"""A file of msgpack pairs (key path, bytes), written and read a pair at a time.

Such a stream has no end mark, so one that was cut between two pairs would look whole. msgpack can spell "an array of
two" in more than one way: here every pair but the last uses the long spelling, and a file that ends after a long one
is known to be cut. Any msgpack reader sees the same pairs, and a stream from another writer is read as it is.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgpack

from easydel.utils import limits
from easydel.utils.errors import CheckpointError
from easydel.utils.paths import TreePath, join

_LAST_PAIR, _PAIR_WITH_MORE = b"\x92", b"\xdc\x00\x02"
# msgpack's first bytes, each with the width of the number that follows it.
_ARRAYS = {0xDC: 2, 0xDD: 4}
_STRINGS = {0xD9: 1, 0xDA: 2, 0xDB: 4}
_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_COUNTS = {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8}


def check_record(key: TreePath, size: int) -> None:
    if len(key) > limits.KEY_PARTS or any(len(str(part).encode()) > limits.KEY_BYTES for part in key):
        raise ValueError(
            f"A key may have {limits.KEY_PARTS} parts of {limits.KEY_BYTES} bytes; {join(key):.80}… has more."
        )
    if size > limits.RECORD_BYTES:
        raise ValueError(
            f"{join(key)} takes {size:,} bytes, and msgpack's limit for one value is {limits.RECORD_BYTES:,}. "
            "Give a smaller float_dtype, or use save_state or save_pretrained, which have no such limit."
        )


def write_pair(handle: IO[bytes], key: TreePath, data: bytes, last: bool) -> None:
    check_record(key, len(data))
    size = b"\xc6" + len(data).to_bytes(4)
    handle.writelines([_LAST_PAIR if last else _PAIR_WITH_MORE, msgpack.packb(key), size, data])


def read_index(handle: IO[bytes], path: Path) -> dict[TreePath, tuple[int, int]]:
    """Where each key's bytes start, and how many they are. It checks the whole file's framing, and reads no value."""
    scanner, index = _Scanner(handle, path), {}
    for key, start, size in scanner.pairs():
        if key in index:
            raise scanner.foreign(f"{join(key)} comes twice")
        index[key] = start, size
    return index


class _Scanner:
    """Compares each declared length with its limit, and with what is left of the file, before it reads."""

    def __init__(self, handle: IO[bytes], path: Path) -> None:
        self.handle, self.path, self.end = handle, path, os.fstat(handle.fileno()).st_size
        self.last_whole = "its start"

    def pairs(self) -> Iterator[tuple[TreePath, int, int]]:
        more = True
        while more or self.handle.tell() < self.end:
            first = self.take(1)[0]
            more = first == _PAIR_WITH_MORE[0]
            if self.length(first, _ARRAYS, range(0x90, 0xA0), "a pair", 2) != 2:
                raise self.foreign("expected a pair")
            count = self.length(self.take(1)[0], _ARRAYS, range(0x90, 0xA0), "a key path", limits.KEY_PARTS)
            key = tuple(self.part() for _ in range(count))
            size = self.length(self.take(1)[0], _BYTES, range(0), "a value's bytes", limits.RECORD_BYTES)
            self.need(size)
            yield key, self.handle.tell(), size
            self.handle.seek(size, os.SEEK_CUR)
            self.last_whole = join(key)

    def part(self) -> str | int:
        first = self.take(1)[0]
        if first < 0x80 or first in _COUNTS:
            return self.length(first, _COUNTS, range(0x80), "an index", 2**64)
        try:
            return self.take(self.length(first, _STRINGS, range(0xA0, 0xC0), "a name", limits.KEY_BYTES)).decode()
        except UnicodeDecodeError:
            raise self.foreign("a name is not UTF-8") from None

    def length(self, first: int, widths: dict[int, int], short: range, what: str, limit: int) -> int:
        if first not in widths and first not in short:
            raise self.foreign(f"expected {what}")
        length = int.from_bytes(self.take(widths[first])) if first in widths else first - short.start
        if length > limit:
            raise self.foreign(f"{what} declares the length {length:,}, over the limit of {limit:,}")
        return length

    def need(self, size: int) -> None:
        if size > self.end - self.handle.tell():
            raise CheckpointError(
                f"{self.path} is cut short: it ends at byte {self.end:,}, and what follows {self.last_whole} is "
                "missing or truncated. Copy or save it again."
            )

    def take(self, size: int) -> bytes:
        self.need(size)
        return self.handle.read(size)

    def foreign(self, problem: str) -> CheckpointError:
        where = f"at byte {self.handle.tell():,}"
        return CheckpointError(f"{self.path} is damaged, or is not a file that save_ckpt wrote ({where}: {problem}).")
