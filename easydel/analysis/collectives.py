"""The collectives of a program that XLA compiled for CPU devices, read from its text."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast)\("
)
_CALL = re.compile(r"\b(body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{[^}]*\}|[^, ]+)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


class Collective(NamedTuple):
    """`bytes` is what one device has after a gather, or puts into anything else. It runs `count` times a step."""

    kind: str
    axes: tuple[str, ...]
    dtype: str
    bytes: int
    count: int  # type: ignore[assignment]


def read_collectives(hlo: str, mesh: Mapping[str, int]) -> list[Collective]:
    """Equal collectives are counted together, and one in a loop once for each turn. The most traffic comes first."""
    bodies: dict[str, list[str]] = {}
    lines: list[str] = []
    entry = ""
    for line in hlo.splitlines():
        if header := _COMPUTATION.match(line):
            lines = bodies.setdefault(header[2], [])
            entry = header[2] if header[1] else entry
        else:
            lines.append(line)

    counts: collections.Counter[tuple[str, tuple[str, ...], str, int]] = collections.Counter()
    for line, runs in _instructions(bodies, entry, 1):
        if found := _COLLECTIVE.search(line):
            groups, arrays = _groups(line, math.prod(mesh.values())), _ARRAY.findall(found[1])
            size = sum(math.prod(_numbers(shape)) * int(bits or 8) // 8 for _, bits, shape in arrays)
            size *= groups.shape[1] if found[2] == "reduce-scatter" else 1
            dtypes = "+".join(sorted({dtype for dtype, _, _ in arrays}))
            counts[found[2], _axes_crossed(groups, mesh), dtypes, size] += runs
    found_all = [Collective(*key, count) for key, count in counts.items()]
    return sorted(found_all, key=lambda collective: -collective.bytes * collective.count)


def _instructions(bodies: Mapping[str, list[str]], name: str, runs: int) -> Iterator[tuple[str, int]]:
    """Each instruction under this computation, and how often it runs. A loop of unknown length counts once."""
    for line in bodies.get(name, ()):
        yield line, runs
        for role, called in _CALL.findall(line):
            turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line) if role == "body" else None
            for callee in re.findall(r"[\w.\-]+", called):
                yield from _instructions(bodies, callee, runs * (int(turns[1]) if turns else 1))


def _numbers(text: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text or "")]


def _iota(shape: str, order: str | None) -> np.ndarray:
    sizes = _numbers(shape)
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(_numbers(order) or range(len(sizes))).ravel()


def _groups(line: str, devices: int) -> np.ndarray:
    """The devices that take part together, a row a group, from any of XLA's spellings."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]+\})\}", line):
        return np.array([_numbers(group) for group in re.findall(r"\{([\d, ]+)\}", listed[1])])
    if iota := re.search(rf"replica_groups=\[([\d,]+)\]<={_IOTA}", line):
        return _iota(iota[2], iota[3]).reshape(_numbers(iota[1]))
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:,? device_ids=\((.*?)\))? \{(.*?)\}", line):
        order = re.fullmatch(_IOTA, named[2] or "")
        ids = _iota(*order.groups()) if order else np.array(_numbers(named[2]) or range(devices))
        return _groups_along(ids, named[1], named[3])
    if "replica_groups={}" in line:
        return np.arange(devices)[None]
    raise ValueError(f"This version of XLA spells a collective's devices in an unknown way: {line.strip()[:300]}")


def _groups_along(ids: np.ndarray, mesh: str, along: str) -> np.ndarray:
    """`along` is like `'a','b':(2)4`: all of axis a, and the factor 4 of axis b that follows a factor 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    places = dict(zip(sizes, np.unravel_index(np.arange(len(ids)), tuple(sizes.values())), strict=True))
    for name, before, size in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", along):
        length = int(size or sizes[name])
        stride = sizes[name] // int(before or 1) // length
        places[name] = places[name] - places[name] // stride % length * stride
    leaders = np.ravel_multi_index(tuple(places.values()), tuple(sizes.values()))
    return ids[np.argsort(leaders, kind="stable")].reshape(len(np.unique(leaders)), -1)


def _axes_crossed(groups: np.ndarray, mesh: Mapping[str, int]) -> tuple[str, ...]:
    places = np.unravel_index(groups, tuple(mesh.values()))
    return tuple(axis for axis, place in zip(mesh, places, strict=True) if (place != place[:, :1]).any())
