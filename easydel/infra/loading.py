"""Loading: build the model without weights, plan its layout, then stream each tensor into its place."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from tqdm.auto import tqdm

from easydel.checkpoints.peft_format import ADAPTER_CONFIG, load_adapter, read_adapter_config
from easydel.checkpoints.quantized_files import unpacker
from easydel.checkpoints.reading import Reader, TiedWeightsDiffer
from easydel.checkpoints.source import Source, Unreachable
from easydel.checkpoints.weight_files import Weights, open_weights
from easydel.checkpoints.writing import CONFIG, GENERATION_CONFIG
from easydel.formats.quantized import Format, QuantizedArray
from easydel.generation.options import GenerationConfig
from easydel.infra import placing
from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.base_module import EasyDeLBaseModule, Origin
from easydel.infra.factory import config_class
from easydel.quantization.apply import quantize_weight, with_formats
from easydel.sharding import hosts
from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.placement import PlaceFns, place
from easydel.utils import tree
from easydel.utils.errors import CheckpointError, warn
from easydel.utils.files import read_json
from easydel.utils.frozen import Untracked
from easydel.utils.logs import is_first_host, logger
from easydel.utils.paths import TreePath, as_path
from easydel.utils.text import format_bytes, some
from easydel.utils.timers import Timers


def config_from_dict(document: Mapping[str, Any]) -> EasyDeLBaseConfig:
    if "model_type" not in document:
        raise CheckpointError("The config has no 'model_type', so there is no telling what model it describes.")
    return config_class(document["model_type"]).from_dict(document)


def read_config(source: Source) -> EasyDeLBaseConfig:
    return config_from_dict(config_document(base_of(source)))


def config_document(source: Source) -> dict[str, Any]:
    return read_json(source.require(CONFIG, "Every Hugging Face model has one."))


def has_adapter(source: Source) -> bool:
    try:
        return source.find(ADAPTER_CONFIG) is not None
    except Unreachable:
        return False


def base_of(source: Source) -> Source:
    """The source itself, or if it holds only an adapter, the model that the adapter names."""
    if source.find(CONFIG) or not has_adapter(source):
        return source
    adapter = read_adapter_config(source)
    if not adapter.get("base_model_name_or_path"):
        raise CheckpointError(f"{source.name} is an adapter that names no base. Load the base, then call load_adapter.")
    hub = {name: value for name, value in source.hub.items() if name not in ("revision", "subfolder")}
    return Source.open(adapter["base_model_name_or_path"], **hub, revision=adapter.get("revision"))


@no_ambient_mesh()
def load_weights(
    model: EasyDeLBaseModule,
    source: Source,
    *,
    choose_formats: Callable[[Any], Mapping[TreePath, Format]],
    shard: bool,
    device: Any,
    shard_fns: PlaceFns | None,
    from_torch: bool | None,
    safe: bool,
    verbose: bool,
    resize_head: bool = False,
) -> Any:
    """Fill a `lazy_init` model, quantizing the weights that `choose_formats` picks as they arrive."""
    together, timers = shard and model.mesh.is_multi_process, Timers(use_wandb=False, tensorboard_writer=None)
    with hosts.all_or_none(together):
        base = base_of(source)
        # A bad mesh, pattern or format should fail before a long download.
        if shard:
            placing.layout_of(model, model.mesh.shape)
        formats = choose_formats(model)
        unpack = unpacker(config_document(base).get("quantization_config"), base.name)
        with timers("fetching"):
            weights = open_weights(base, from_torch, safe)
    if together:
        _check_hosts_agree(model, weights, formats, has_adapter(source))
    weights = weights._replace(tensors=unpack(weights.tensors))
    if (fitted := model.fitted_to(weights.tensors)) is not model:
        model, formats = fitted, choose_formats(fitted)
    try:
        reader = Reader(model, weights, base.name, model.new_head, resize_head, together)
    except TiedWeightsDiffer as error:
        warn(f"{error} Both were loaded, as transformers does.")
        model = model.untie()
        reader, formats = Reader(model, weights, base.name, model.new_head, resize_head), choose_formats(model)
    plain, model = model, with_formats(with_formats(model, reader.formats), formats)
    placer = placing.placer_for(model, shard_fns, shard=shard, whole=device)
    # A weight is quantized whole on this host, or where no host reads all of it, as it lies on the mesh.
    staging = dataclasses.replace(placer, layout=placing.layout_of(plain, model.mesh.shape)) if together else placer

    values, targets, quiet = {}, model.parameters, not (verbose and is_first_host())
    total = tree.nbytes(list(targets.values()))
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=quiet) as bar:
        for path in reader.paths:
            shared = placer.is_shared(path)
            with timers("reading"):
                value = reader.unread(path) if shared else reader.read(path)
            timers("placing").start()
            if path in formats and not isinstance(value, QuantizedArray):
                value = staging(path, value) if shared else place(value, placer.whole)
                value = quantize_weight(path, value, formats[path])
            # Transfers are asynchronous; waiting keeps one tensor on the host at a time.
            values[path] = value = jax.block_until_ready(placer(path, value))
            timers("placing").stop()
            bar.update(tree.nbytes(value))
    logger.debug("Loaded %s (%s). %s", base.name, format_bytes(total), timers.summary())

    model = tree.with_values(model, values)
    model.origin = Untracked(Origin(base, reader.report))
    model.generation_config = _read_generation_config(base) or model.generation_config
    random = reader.report.initialized
    if has_adapter(source):
        model = load_adapter(model, source, safe)
        random = tuple(path for path in random if as_path(path) not in tree.find(model, tree.TRAINED))
    if random:
        warn(f"{base.name} has no weights for {some(random)}, so they start random. Train the model before using it.")
    return model


def _check_hosts_agree(model: Any, weights: Weights, formats: Mapping[TreePath, Format], adapted: bool) -> None:
    """Each host reads its shards from its own files, so files that differ would make one model of two."""
    hosts.agree(
        "Give every host the same files and the same arguments.",
        weights=hosts.digest(weights.sample(), adapted),
        config=hosts.digest(model.config.to_dict() | {"_name_or_path": None}),
        dtypes=[model.dtype.name, model.param_dtype.name],
        mesh=dict(model.mesh.shape),
        partition_rules=hosts.digest(model.config.partition_rules),
        quantization=hosts.digest(list(formats.items())),
    )


def _read_generation_config(source: Source) -> GenerationConfig | None:
    try:
        path = source.find(GENERATION_CONFIG)
    except Unreachable as error:
        warn(f"{error} Generation will use the stop tokens of config.json.")
        return None
    if path is None:
        return None
    stamps = ("transformers_version", "_from_model_config")
    return GenerationConfig({key: value for key, value in read_json(path).items() if key not in stamps})
