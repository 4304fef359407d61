"""Holding a plan against what XLA really compiles."""

import dataclasses
import math
import numbers
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from easydel.analysis.blueprint import Blueprint, prepare
from easydel.analysis.compiling import Compiled, Request, compile_step
from easydel.analysis.job import Job
from easydel.analysis.memory import MemoryModel
from easydel.infra.base_module import Origin
from easydel.utils.errors import UnsupportedError
from easydel.utils.frozen import Untracked
from easydel.utils.text import format_bytes

CAVEATS = (
    "This is XLA's CPU compiler. Its temporary memory says nothing of a TPU's or a GPU's.",
    "On a CPU, 16-bit collectives run in float32, and a reduce-scatter may show as an all-reduce.",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """Bytes are one device's.

    `collectives` has a row for each `kind`, `axis` and size: `bytes` in each, `count` a step, and `total_bytes`.
    `argument_bytes` is the compiler's count of the step's arguments, and `planned_bytes` is ours: weights, optimizer
    state and cache, plus `input_bytes` of tokens, masks and counters.
    """

    mesh: Mapping[str, int]
    layers: int
    collectives: pd.DataFrame
    argument_bytes: int
    planned_bytes: int
    input_bytes: int
    cpu_temporary_bytes: int
    caveats: tuple[str, ...] = CAVEATS

    @property
    def agrees(self) -> bool:
        return self.argument_bytes == self.planned_bytes

    @property
    def by_axis(self) -> pd.DataFrame:
        """`count` and `total_bytes` for each kind of collective on each axis, the most traffic first."""
        sums = self.collectives.groupby(["kind", "axis"], as_index=False)[["count", "total_bytes"]].sum()
        return sums.sort_values("total_bytes", ascending=False, ignore_index=True)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in self.mesh.items())
        lines = [
            f"{self.layers} layer(s) compiled for ({axes})",
            f"Arguments a device: {self.argument_bytes:,} bytes by the compiler, {self.planned_bytes:,} by the plan.",
            *(
                f"  {count} × {kind} over {axis}: {format_bytes(size)}"
                for kind, axis, count, size in self.by_axis.itertuples(index=False)
            ),
        ]
        return "\n".join([*lines, *self.caveats])


def verify(blueprint: Blueprint, job: Job, mesh: Mapping[str, int], layers: int | None) -> Verification:
    if layers is not None and (not isinstance(layers, numbers.Integral) or layers < 1):
        raise ValueError(f"layers must be a whole number, 1 or more, or None for all of them; not {layers!r}.")
    if job.cache_dtype not in (None, job.dtype):
        raise UnsupportedError("No real step has a cache in another dtype than the model's. Leave cache_dtype out.")
    if job.trains and not hasattr(blueprint.sample, "chunked_loss"):
        raise UnsupportedError(f"The Trainer has no step for a {type(blueprint.sample).__name__}.")

    # A clone without what only this process can have: its devices, and its files.
    model = prepare(blueprint.whole, job).with_config(sharding_axis_dims=tuple(mesh.values()), backend=None)
    model.origin = Untracked(Origin())
    if layers is not None:
        del model.blocks[layers:]
    done: Any = dict.fromkeys(("quantization_method", "quantization_pattern", "quantization_recipe", "lora_rank"))
    planned = MemoryModel(Blueprint(model), dataclasses.replace(job, **done))
    splits = planned.splits(mesh)
    memory, request = planned.on(splits), Request(model, job, dict(mesh), splits.rows)
    devices = math.prod(mesh.values())
    compiled = compile_step(request) if devices <= _cpu_devices() else _in_subprocess(request, devices)

    # The step takes the trainable weights in float32, which is the size of their gradients.
    parts = planned.anatomy.on(mesh)
    frozen = sum(part.bytes * part.tensor.count for part in parts if not (job.trains and part.tensor.trains))
    ours = frozen + memory.gradients + memory.optimizer + memory.cache + compiled.input_bytes
    return Verification(
        mesh,
        planned.anatomy.layers,
        _table(compiled),
        compiled.argument_bytes,
        ours,
        compiled.input_bytes,
        compiled.temporary_bytes,
    )


def _table(compiled: Compiled) -> pd.DataFrame:
    rows = [
        (kind, "×".join(axes), dtype, size, count, size * count)
        for kind, axes, dtype, size, count in compiled.collectives
        if axes
    ]
    return pd.DataFrame(rows, columns=["kind", "axis", "dtype", "bytes", "count", "total_bytes"])


def _cpu_devices() -> int:
    try:
        return jax.local_device_count("cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return 0


def _in_subprocess(request: Request, devices: int) -> Any:
    """A process can't gain devices once JAX has started. This one is kept off any accelerator."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        command = [sys.executable, "-m", compile_step.__module__, str(devices), str(answer)]
        done = subprocess.run(command, input=pickle.dumps(tuple(request)), env=environment, capture_output=True)
        if done.returncode:
            raise RuntimeError(
                f"Compiling for {devices} simulated devices failed with status {done.returncode}. If it ran out of "
                f"memory, try verify(layers=2).\n{done.stderr.decode(errors='replace')[-2000:]}"
            )
        return Compiled(*pickle.loads(answer.read_bytes()))
