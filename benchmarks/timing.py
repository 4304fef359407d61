"""What the benchmarks share. Peers take turns within one run, so both meet the same machine."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version

import jax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def best_in_turns(runs: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    times = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(round_[name] for round_ in times) for name in runs}


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """A list that gains the name of each program that XLA compiles."""
    names: list[str] = []

    def listen(event: str, duration_secs: float, **details: object) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(str(details.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def describe(*packages: str) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    return f"{os.cpu_count()} {platform.machine()} cores, backend {jax.default_backend()}; {versions}"
