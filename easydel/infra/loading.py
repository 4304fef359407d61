"""Loading: build the model without weights, plan its layout, then stream each tensor into its place."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from tqdm.auto import tqdm

from easydel.checkpoints.peft_format import ADAPTER_CONFIG, load_adapter, read_adapter_config
from easydel.checkpoints.quantized_files import unpacker
from easydel.checkpoints.reading import Reader, TiedWeightsDiffer
from easydel.checkpoints.source import Source, Unreachable
from easydel.checkpoints.weight_files import open_weights
from easydel.checkpoints.writing import CONFIG, GENERATION_CONFIG
from easydel.formats.quantized import Format, QuantizedArray
from easydel.generation.options import GenerationConfig
from easydel.infra import placing
from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.base_module import EasyDeLBaseModule, Origin
from easydel.infra.factory import config_class
from easydel.quantization.apply import quantize_weight, with_formats
from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.placement import PlaceFns, place
from easydel.utils import tree
from easydel.utils.errors import CheckpointError, warn
from easydel.utils.files import read_json
from easydel.utils.frozen import Untracked
from easydel.utils.logs import logger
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


def _has_adapter(source: Source) -> bool:
    try:
        return source.find(ADAPTER_CONFIG) is not None
    except Unreachable:
        return False


def base_of(source: Source) -> Source:
    """The source itself, or if it holds only an adapter, the model that the adapter names."""
    if source.find(CONFIG) or not _has_adapter(source):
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
    base = base_of(source)
    # A bad mesh, pattern or format should fail before a long download.
    if shard:
        placing.layout_of(model, model.mesh.shape)
    formats = choose_formats(model)
    unpack = unpacker(config_document(base).get("quantization_config"), base.name)

    timers = Timers(use_wandb=False, tensorboard_writer=None)
    with timers("fetching"):
        weights = open_weights(base, from_torch, safe)
    weights = weights._replace(tensors=unpack(weights.tensors))
    if (fitted := model.fitted_to(weights.tensors)) is not model:
        model, formats = fitted, choose_formats(fitted)
    try:
        reader = Reader(model, weights, base.name, model.new_head, resize_head)
    except TiedWeightsDiffer as error:
        warn(f"{error} Both were loaded, as transformers does.")
        model = model.untie()
        reader, formats = Reader(model, weights, base.name, model.new_head, resize_head), choose_formats(model)
    model = with_formats(with_formats(model, reader.formats), formats)
    placer = placing.placer_for(model, shard_fns, shard=shard, whole=device)

    values, targets = {}, model.parameters
    total = tree.nbytes(list(targets.values()))
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=not verbose) as bar:
        for path in reader.paths:
            with timers("reading"):
                value = reader.read(path)
            timers("placing").start()
            if path in formats and not isinstance(value, QuantizedArray):
                value = quantize_weight(path, place(value, placer.whole), formats[path])
            # Transfers are asynchronous; waiting keeps one tensor on the host at a time.
            values[path] = value = jax.block_until_ready(placer(path, value))
            timers("placing").stop()
            bar.update(tree.nbytes(value))
    logger.debug("Loaded %s (%s). %s", base.name, format_bytes(total), timers.summary())

    model = tree.with_values(model, values)
    model.origin = Untracked(Origin(base, reader.report))
    model.generation_config = _read_generation_config(base) or model.generation_config
    random = reader.report.initialized
    if _has_adapter(source):
        model = load_adapter(model, source, safe)
        random = tuple(path for path in random if as_path(path) not in tree.find(model, tree.TRAINED))
    if random:
        warn(f"{base.name} has no weights for {some(random)}, so they start random. Train the model before using it.")
    return model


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
