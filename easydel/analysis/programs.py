"""Programs that are compiled and never run, and the memory that running them in turn would take."""

import dataclasses
import math
import os
import re
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NoReturn

import jax

from easydel.analysis.collectives import parameter_bytes
from easydel.analysis.tpu_compiler import refused_bytes


class Refused(Exception):
    """The compiler found no room for a program, which needs `size` bytes with its arguments."""

    def __init__(self, message: str, size: int) -> None:
        super().__init__(message)
        self.size = size


@dataclasses.dataclass
class Program:
    """Bytes are one device's, with the padding of its layouts. `output_bytes` leaves out what reuses an argument."""

    name: str
    text: str
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    code_bytes: int
    compile_seconds: float  # of CPU time, on all threads
    donates: bool

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes + self.code_bytes


def compile_program(name: str, lower: Callable[[], jax.stages.Lowered]) -> tuple[Program, Any]:
    """With the shapes and shardings of its results."""
    start, lowered = time.process_time(), lower()
    compiled = _compiled(lowered)
    results = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        lowered.out_info,
        compiled.output_shardings,
    )
    return _measured(name, compiled, start), results


def assign_memory(name: str, lower: Callable[[], jax.stages.Lowered], limit: int) -> Program:
    """Compile only until every array has its place, which is before the slow part, generating code.

    XLA can't be stopped, so it goes on in a thread until the process ends. Its dump tells how far it has come.
    """
    start, lowered, folder = time.process_time(), lower(), Path(os.environ["TPU_LOG_DIR"], "dump")
    job = ThreadPoolExecutor(1).submit(_compiled, lowered, {"xla_dump_to": str(folder)})
    while not wait([job], timeout=0.2).done:
        if not any(folder.glob("*after_buffer_assignment.txt")):  # the last of the files that it writes then
            continue
        report, text = (next(folder.glob(f"*after_optimizations{end}.txt")) for end in ("-memory-usage-report", ""))
        total = int(re.findall(r"Total bytes\D*(\d+)", report.read_text())[0])
        if total > limit:  # the refusal follows at once
            break
        hlo = text.read_text()
        arguments = parameter_bytes(hlo)
        return Program(name, hlo, arguments, 0, total - arguments, 0, time.process_time() - start, False)
    return _measured(name, job.result(), start)


def _compiled(lowered: jax.stages.Lowered, options: Any = None) -> jax.stages.Compiled:
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if size := refused_bytes(str(error)):
            raise Refused(str(error), size) from error
        raise


def _measured(name: str, compiled: jax.stages.Compiled, start: float) -> Program:
    seconds, sizes = time.process_time() - start, compiled.memory_analysis()
    assert sizes is not None
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    parts = sizes.argument_size_in_bytes, outputs, sizes.temp_size_in_bytes, sizes.generated_code_size_in_bytes
    return Program(name, compiled.as_text() or "", *parts, seconds, sizes.alias_size_in_bytes > 0)


def device_bytes(arrays: Any) -> int:
    """What one device holds of these arrays, without padding."""
    placed = (x for x in jax.tree.leaves(arrays) if getattr(x, "sharding", None) is not None)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in placed)


class HostWaits(Exception):
    """The host has asked for a value, so a rehearsal can go no further."""


class _Result(jax.ShapeDtypeStruct):
    """An array that a program would have made. Its memory is taken for as long as Python holds it."""

    def _wait(self, *_: Any, **__: Any) -> NoReturn:
        raise HostWaits

    __bool__ = __array__ = __index__ = _wait

    def block_until_ready(self) -> "_Result":
        return self


class Rehearsal:
    """Stands in for jitted functions, compiling each once. `peak_bytes` is the most that is held beside the weights."""

    def __init__(self) -> None:
        self.calls: list[Program] = []
        self.peak_bytes = 0
        self._programs: dict[Any, tuple[Program, Any]] = {}
        self._held: weakref.WeakValueDictionary[int, _Result] = weakref.WeakValueDictionary()

    @property
    def programs(self) -> list[Program]:
        return [program for program, _ in self._programs.values()]

    def __call__(self, jitted: Any, *args: Any, **kwargs: Any) -> Any:
        given, (leaves, structure) = kwargs, jax.tree.flatten((args, kwargs))
        shapes = [_shape(x) if hasattr(x, "shape") else x for x in leaves]
        args, kwargs = jax.tree.unflatten(structure, shapes)
        held = device_bytes(list(self._held.values()))
        if (key := (jitted, structure, *shapes)) not in self._programs:
            try:
                self._programs[key] = compile_program(jitted.__name__, lambda: jitted.lower(*args, **kwargs))
            except Refused as refusal:
                self.peak_bytes = max(self.peak_bytes, held + refusal.size - device_bytes(shapes))
                raise
        program, results = self._programs[key]
        self.calls.append(program)
        self.peak_bytes = max(self.peak_bytes, held + program.output_bytes + program.temporary_bytes)
        for array in jax.tree.leaves(given.get("cache")) * program.donates:  # its memory is now a result's
            self._held.pop(id(array), None)
        results = jax.tree.map(lambda x: _Result(x.shape, x.dtype, sharding=x.sharding), results)
        self._held.update({id(x): x for x in jax.tree.leaves(results)})
        return results


def _shape(array: Any) -> jax.ShapeDtypeStruct:
    """Real arrays are the host's, and go wherever the program is."""
    sharding = array.sharding if isinstance(array, jax.ShapeDtypeStruct) else None
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
