"""Loading: build the model without weights, plan its layout, then stream each tensor into its place."""

from collections.abc import Mapping
from typing import Any

import jax
from tqdm.auto import tqdm

from easydel.checkpoints.reading import Reader, TiedWeightsDiffer
from easydel.checkpoints.source import Source, Unreachable
from easydel.checkpoints.weight_files import open_weights
from easydel.checkpoints.writing import CONFIG, GENERATION_CONFIG
from easydel.generation.options import GenerationConfig
from easydel.infra import placing
from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.base_module import EasyDeLBaseModule, Origin
from easydel.infra.factory import config_class
from easydel.sharding.activations import no_ambient_mesh
from easydel.sharding.placement import PlaceFns
from easydel.utils import tree
from easydel.utils.errors import CheckpointError, warn
from easydel.utils.files import read_json
from easydel.utils.frozen import Untracked


def config_from_dict(document: Mapping[str, Any]) -> EasyDeLBaseConfig:
    if "model_type" not in document:
        raise CheckpointError("The config has no 'model_type', so there is no telling what model it describes.")
    return config_class(document["model_type"]).from_dict(document)


def read_config(source: Source) -> EasyDeLBaseConfig:
    return config_from_dict(read_json(source.require(CONFIG, "Every Hugging Face model has one.")))


@no_ambient_mesh()
def load_weights(
    model: EasyDeLBaseModule,
    source: Source,
    *,
    shard: bool,
    device: Any,
    shard_fns: PlaceFns | None,
    from_torch: bool | None,
    safe: bool,
    verbose: bool,
) -> Any:
    """Fill a `lazy_init` model."""
    # Planned first, so that a bad mesh or rule fails before a long download.
    placer = placing.placer_for(model, shard_fns, shard=shard, whole=device)
    weights = open_weights(source, from_torch, safe)
    try:
        reader = Reader(model, weights, source.name)
    except TiedWeightsDiffer as error:
        if not model.config.tie_word_embeddings:
            raise
        warn(f"{error} Both were loaded, as transformers does.")
        untied = model.config.replace(tie_word_embeddings=False)
        model = model.lazy_init(untied, model.dtype, model.param_dtype, model.precision)
        placer = placing.placer_for(model, shard_fns, shard=shard, whole=device)
        reader = Reader(model, weights, source.name)

    values, targets = {}, model.parameters
    total = tree.nbytes(list(targets.values()))
    with tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=not verbose) as bar:
        for path, read in reader:
            # Transfers are asynchronous; waiting keeps one tensor on the host at a time.
            values[path] = jax.block_until_ready(placer(path, read()))
            bar.update(tree.nbytes(targets[path]))

    model = tree.with_values(model, values)
    model.origin = Untracked(Origin(source, reader.report))
    model.generation_config = _read_generation_config(source) or model.generation_config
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
