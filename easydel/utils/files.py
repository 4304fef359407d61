"""Reading JSON as people save it, and replacing a folder's files all at once."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from easydel.utils.errors import CheckpointError

StrPath = str | os.PathLike[str]

_STAGING = ".easydel-staging-"
_COMMITTED = ".easydel-committed"
_OUTDATED = ".outdated.json"


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


@contextlib.contextmanager
def atomic_file(path: StrPath) -> Iterator[IO[bytes]]:
    """Give a handle whose bytes replace the file all at once, or not at all."""
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to save as.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".easydel-partial-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as handle:
            yield handle
            handle.flush()
            os.fsync(handle.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_files(directory: StrPath, replaces: str | None = None) -> Iterator[Path]:
    """Give a staging folder whose files enter `directory` together, or not at all.

    Files whose names match the regex `replaces` and were not written again are removed; all others stay.
    One rename commits the save. If the process dies after it, `finish_save` completes the move.
    """
    directory = Path(directory).expanduser()
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file. Give a folder to save into.")
    directory.mkdir(parents=True, exist_ok=True)
    finish_save(directory)
    for abandoned in directory.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=directory))
    try:
        yield staging
        old = [file.name for file in directory.iterdir() if replaces and re.fullmatch(replaces, file.name)]
        write_json(staging / _OUTDATED, {"names": [name for name in old if not (staging / name).exists()]})
        for file in filter(Path.is_file, staging.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        staging.rename(directory / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        try:
            finish_save(directory)
        except KeyboardInterrupt:
            finish_save(directory)  # other programs read the folder too, so never leave it half moved
            raise


def finish_save(directory: Path) -> None:
    """Complete a committed save whose process was killed while moving its files into place."""
    committed = directory / _COMMITTED
    if not committed.is_dir():
        return
    with _turn_at(committed / _OUTDATED):
        if (committed / _OUTDATED).exists():
            for file in sorted(committed.iterdir()):
                if file.is_dir():
                    shutil.rmtree(directory / file.name, ignore_errors=True)
                if file.name != _OUTDATED:
                    file.replace(directory / file.name)
            for name in read_json(committed / _OUTDATED)["names"]:
                outdated = directory / Path(name).name
                if outdated.is_file():
                    outdated.unlink()
            (committed / _OUTDATED).unlink()
    shutil.rmtree(committed, ignore_errors=True)


@contextlib.contextmanager
def _turn_at(file: Path) -> Iterator[None]:
    """Hosts that restart together all find the same unfinished save, and one would delete what another has moved."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # no locks here, or the file is gone because the work is done
            import fcntl

            fcntl.flock(stack.enter_context(file.open("r+b")), fcntl.LOCK_EX)
        yield
