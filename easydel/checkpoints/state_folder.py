"""The folder that `save_state` writes: a JSON manifest beside an Orbax checkpoint for each group of arrays."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from easydel.checkpoints import state_arrays
from easydel.sharding.devices import wait_for_hosts
from easydel.utils.errors import CheckpointError
from easydel.utils.files import StrPath, atomic_files, finish_save, read_json, write_json

FORMAT_VERSION = 1
MANIFEST = "easydel-state.json"
ARRAYS = "easydel-state"
TRAINED, FROZEN, OPTIMIZER = "trained", "frozen", "optimizer"
_CALLED = {TRAINED: "the trained weights", FROZEN: "the frozen weights", OPTIMIZER: "the optimizer's state"}


def holds_state(directory: StrPath) -> bool:
    folder = Path(directory).expanduser()
    finish_save(folder)
    return (folder / MANIFEST).is_file()


def base_folder(checkpoint: Path, fingerprint: str) -> Path:
    """Where a run keeps the frozen weights that its checkpoints share."""
    return checkpoint.resolve().parent / f"base-{fingerprint[:16]}"


def write_state(
    directory: StrPath,
    manifest: Mapping[str, Any],
    groups: Mapping[str, Any],
    float_dtype: Any = None,
    documents: Mapping[str, Any] | None = None,
) -> None:
    """Replace the folder's state all at once. With several hosts, all must call this, and see the same folder."""
    listings = {name: state_arrays.listing(group) for name, group in groups.items()}
    whole = {"format_version": FORMAT_VERSION, **manifest, "arrays": listings}
    with _staging(directory) as staging:
        if jax.process_index() == 0:
            (staging / ARRAYS).mkdir()
            for name, content in {MANIFEST: whole, **(documents or {})}.items():
                write_json(staging / name, content)
        for name, group in groups.items():
            state_arrays.write_arrays(staging / ARRAYS / name, group, float_dtype)


@contextlib.contextmanager
def _staging(directory: StrPath) -> Iterator[Path]:
    """The first host's staging folder, on every host."""
    with contextlib.ExitStack() as stack:
        name = (
            stack.enter_context(atomic_files(directory, r"trainer_state\.json")).name if not jax.process_index() else ""
        )
        if jax.process_count() > 1:
            sent = multihost_utils.broadcast_one_to_all(np.frombuffer(name.encode().ljust(64), np.uint8))
            name = np.asarray(sent, np.uint8).tobytes().decode().rstrip()
        yield Path(directory).expanduser() / name
    wait_for_hosts("write_state")


@dataclasses.dataclass(frozen=True)
class SavedState:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, directory: StrPath) -> "SavedState":
        folder = Path(directory).expanduser()
        if not holds_state(folder):
            inner = sorted(path.parent.name for path in folder.glob(f"checkpoint-*/{MANIFEST}"))
            hint = (
                f"Give one of its checkpoints, such as {inner[-1]}" if inner else "Give a folder that save_state wrote"
            )
            raise CheckpointError(f"There is no saved state in {folder}: {MANIFEST} is missing. {hint}.")
        manifest = read_json(folder / MANIFEST)
        if manifest.get("format_version") != FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest.get('format_version')!r}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade easydel-workbench."
            )
        return cls(folder, manifest)

    def __getitem__(self, key: str) -> Any:
        if key not in self.manifest:
            raise CheckpointError(f"{self.folder / MANIFEST} has no {key!r}. Give a folder that save_state wrote.")
        return self.manifest[key]

    def has(self, group: str) -> bool:
        return group in self["arrays"]

    def shapes(self, group: str) -> dict[str, jax.ShapeDtypeStruct]:
        listing = self["arrays"][group]
        return {
            name: jax.ShapeDtypeStruct(tuple(leaf["shape"]), jax.numpy.dtype(leaf["dtype"]))
            for name, leaf in listing.items()
        }

    def read(self, group: str, like: Any) -> Any:
        return state_arrays.read_arrays(self.folder / ARRAYS / group, self["arrays"][group], like, _CALLED[group])

    def base(self) -> "SavedState":
        """The state that holds this one's frozen weights: itself, or its run's base folder."""
        if self.has(FROZEN):
            return self
        folder = base_folder(self.folder, self["base_fingerprint"])
        if not holds_state(folder):
            raise CheckpointError(
                f"{self.folder} holds only what was trained, and its frozen weights ({folder.name}) are not beside "
                "it. Copy that folder too, or build the same model and restore into it with load_state or "
                "resume_from_checkpoint."
            )
        return SavedState.open(folder)
