"""Writing a model as transformers reads it: to a folder, to the Hub, or to a torch module."""

import contextlib
import fnmatch
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.numpy

from easydel.checkpoints.peft_format import ADAPTER_CONFIG, ADAPTER_PICKLE, ADAPTER_WEIGHTS
from easydel.checkpoints.source import Source
from easydel.checkpoints.weight_files import EASYDEL, INDEX, SAFETENSORS, TORCH
from easydel.sharding.hosts import all_or_none, gather, on_first_host
from easydel.utils import tree
from easydel.utils.errors import CheckpointError, warn
from easydel.utils.files import StrPath, atomic_files, read_json, write_json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MAX_SHARD_SIZE = "2GB"  # a shard is held on the host while it is written, and Colab has 12 GB

_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# Left beside a new save, these could be read in its place.
_OLD_FILES = (
    *(f"{name}{suffix}" for name in (SAFETENSORS, TORCH) for suffix in ("", INDEX)),
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    EASYDEL,
    GENERATION_CONFIG,
    ADAPTER_CONFIG,
    ADAPTER_PICKLE,
    ADAPTER_WEIGHTS,
)


def _write_safetensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)  # safetensors makes a file that only its owner can read


def write_tensors(folder: Path, tensors: Iterator[tuple[str, np.ndarray]], max_shard_size: int | str) -> None:
    """Write one safetensors file, or shards and their index."""
    limit = _parse_size(max_shard_size)
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        _write_safetensors(pending, folder / f"{len(shards)}.part")
        shards.append(list(pending))
        pending.clear()

    for key, array in tensors:
        if pending and tree.nbytes(pending) + array.nbytes > limit:
            flush()
        pending[key] = array
        total += array.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = SAFETENSORS if len(shards) == 1 else f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / f"{index}.part").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        write_json(folder / (SAFETENSORS + INDEX), {"metadata": {"total_size": total}, "weight_map": weight_map})


def _parse_size(size: int | str) -> float:
    match = re.fullmatch(r"([\d.]+)\s*(?:([KMGT])(I?))?B?", str(size).upper())
    if not match:
        raise ValueError(f"max_shard_size={size!r} should be a number of bytes, or a size such as '2GB'.")
    return float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")


def save_folder(
    directory: StrPath,
    documents: Mapping[str, Mapping[str, Any]],
    tensors: Iterator[tuple[str, np.ndarray]],
    tokenizer: Any,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    adapter: tuple[Mapping[str, Any], dict[str, np.ndarray]] | None = None,
) -> None:
    """Save JSON documents, tensors and a tokenizer (an object, or the `Source` to copy its files from) at once."""
    with on_first_host(directory, tensors) as writes:
        if not writes:
            return
        copies = {}
        if isinstance(tokenizer, Source) and not _has_tokenizer(Path(directory).expanduser(), documents[CONFIG]):
            copies = _find_tokenizer(tokenizer)
        outdated = [*map(fnmatch.translate, _OLD_FILES), *map(re.escape, _TOKENIZER_FILES if copies else ())]
        with atomic_files(directory, replaces="|".join(outdated)) as staging:
            for name, content in documents.items():
                write_json(staging / name, content)
            write_tensors(staging, tensors, max_shard_size)
            if adapter:
                _write_adapter(staging, *adapter)
            for name, path in copies.items():
                shutil.copyfile(path, staging / name)
            if hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(staging)


def save_adapter_folder(directory: StrPath, config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    with on_first_host(directory) as writes:
        if writes:
            with atomic_files(directory, replaces=re.escape(ADAPTER_PICKLE)) as staging:
                _write_adapter(staging, config, tensors)


def _write_adapter(folder: Path, config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    write_json(folder / ADAPTER_CONFIG, config)
    _write_safetensors(tensors, folder / ADAPTER_WEIGHTS)


def _has_tokenizer(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether the folder has a tokenizer to keep: its user may have changed it. Another model's doesn't count."""
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        return False
    try:
        previous = read_json(folder / CONFIG)
    except OSError:
        return True
    return all(previous.get(key) == config.get(key) for key in ("model_type", "vocab_size"))


def _find_tokenizer(source: Source) -> dict[str, Path]:
    lost = source.folder is not None and not source.folder.is_dir()
    found, names = {}, list(_TOKENIZER_FILES)
    while names:
        try:
            if path := source.find(names[-1]):
                found[names[-1]] = path
        except CheckpointError:
            if not lost:  # wait for the network once only: the cache has the tokenizer if it was ever loaded
                lost, source = True, Source(source.name, None, source.hub | {"local_files_only": True})
                continue
        names.pop()
    if lost and not found:
        warn(f"{source.name} can't be reached, so its tokenizer was not saved with the model. Pass tokenizer=.")
    return found


def upload(save: Callable[[str], None], repo_id: str, private: bool | None, token: Any, **commit: Any) -> str:
    """Make the repository if need be, and commit what `save` writes. Gives the commit's URL."""
    api, first = huggingface_hub.HfApi(token=token), jax.process_index() == 0
    with tempfile.TemporaryDirectory() as folder:
        with all_or_none(), _explaining_refusal(repo_id):
            if first:
                repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        save(folder)
        with all_or_none(), _explaining_refusal(repo_id):
            options = {"repo_id": repo_id, "folder_path": folder, "delete_patterns": list(_OLD_FILES), **commit}
            url = api.upload_folder(**options).commit_url if first else ""
    return gather(url)[0]


@contextlib.contextmanager
def _explaining_refusal(repo_id: str) -> Iterator[None]:
    try:
        yield
    except huggingface_hub.errors.HfHubHTTPError as error:
        raise CheckpointError(
            f"The Hub refused the upload to {repo_id}. Sign in with `hf auth login`, or pass a token= that may "
            f"write. It said: {error}"
        ) from error


def to_torch(
    documents: Mapping[str, Mapping[str, Any]],
    tensors: Iterator[tuple[str, np.ndarray]],
    torch_class: Callable[[], Any] | None = None,
    **kwargs: Any,
) -> Any:
    """The transformers model that a saved folder would load as, without the folder; or a `torch_class()`."""
    try:
        import torch
    except ImportError:
        raise ImportError("to_torch() needs torch: `pip install torch`. save_pretrained() doesn't.") from None
    import transformers

    def convert(array: np.ndarray) -> Any:
        array = np.array(array)  # torch may write to it, and JAX's arrays must never change
        is_bfloat16 = array.dtype.name == "bfloat16"
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)

    settings = dict(documents[CONFIG])
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    for name in [name for name in kwargs if name != "dtype" and hasattr(config, name)]:
        setattr(config, name, kwargs.pop(name))
    kwargs.setdefault("dtype", getattr(torch, settings["dtype"]))
    model = (torch_class() if torch_class else getattr(transformers, settings["architectures"][0])).from_pretrained(
        None, config=config, state_dict={key: convert(array) for key, array in tensors}, **kwargs
    )
    if GENERATION_CONFIG in documents:
        model.generation_config = transformers.GenerationConfig.from_dict(dict(documents[GENERATION_CONFIG]))
    return model
