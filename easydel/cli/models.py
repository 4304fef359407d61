"""Opening what a command names."""

from typing import Any

from easydel.checkpoints.source import Source
from easydel.checkpoints.writing import CONFIG
from easydel.infra.factory import registered_modules
from easydel.infra.loading import base_of, config_document, read_config
from easydel.modules.auto.auto_model import BaseAutoEasyModel
from easydel.sharding.devices import simulate_devices
from easydel.utils.compiling import enable_compilation_cache
from easydel.utils.enums import TaskType
from easydel.utils.errors import CheckpointError


def start_jax(simulated: int | None, compile_cache: bool) -> None:
    if simulated is not None:
        simulate_devices(simulated)
    if compile_cache:
        enable_compilation_cache()


def load_as_stored(name: str, dtype: str | None, **options: Any) -> Any:
    """With the head that its config names and, by default, in its own dtype: saving it again then loses nothing."""
    source = Source.open(name)
    model_type, document = read_config(source).model_type, config_document(base_of(source))
    modules = {task: module for (task, family), module in registered_modules().items() if family == model_type}
    tasks = [task for task in TaskType if task in modules]
    task = next((task for task in tasks if modules[task].__name__ in (document.get("architectures") or ())), tasks[0])
    stored = dtype or document.get("dtype") or document.get("torch_dtype") or "float32"
    return _auto_class(task).from_pretrained(name, param_dtype=stored, **options)


def load_tokenizer(name: str) -> Any:
    """The model's own, or for a bare adapter its base's."""
    source = Source.open(name)
    files = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
    if not any(map(source.find, files)):
        if source.find(CONFIG) is None and (base := base_of(source)) is not source:
            return load_tokenizer(base.name)
        raise CheckpointError(f"{name} has no tokenizer. Name one with --tokenizer.")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(source.folder or name, trust_remote_code=False)


def text_generator(name: str) -> type[BaseAutoEasyModel]:
    """The Auto class that makes this model write text."""
    model_type, modules = read_config(Source.open(name)).model_type, registered_modules()
    for task in (TaskType.CAUSAL_LM, TaskType.SEQUENCE_TO_SEQUENCE, TaskType.IMAGE_TEXT_TO_TEXT):
        if (task, model_type) in modules:
            return _auto_class(task)
    raise ValueError(f"{name} is a {model_type} model, which doesn't generate from text.")


def _auto_class(task: TaskType) -> type[BaseAutoEasyModel]:
    return next(auto for auto in BaseAutoEasyModel.__subclasses__() if auto.model_task == task)
