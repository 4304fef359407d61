"""Load Hugging Face models into JAX, shard them, quantize them, fine-tune them, and take them back.

Each name's module is imported when the name is first used, so importing this starts nothing.
"""

from typing import TYPE_CHECKING

from easydel.utils.lazy import lazy_exports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from easydel.analysis.hardware import Hardware
    from easydel.analysis.lora_report import LoraReport, lora_spectrum
    from easydel.analysis.planner import Plan, plan
    from easydel.analysis.quantization_report import QuantizationReport, quantization_error
    from easydel.analysis.sharding_report import ShardingReport, explain_sharding
    from easydel.checkpoints.reading import LoadReport
    from easydel.formats.quantized import QuantizedArray
    from easydel.generation.options import GenerationConfig
    from easydel.infra.base_config import EasyDeLBaseConfig, EasyDeLBaseConfigDict
    from easydel.infra.base_module import EasyDeLBaseModule
    from easydel.infra.base_state import EasyDeLState
    from easydel.infra.factory import register_config, register_module
    from easydel.infra.loss_utils import LossConfig, LossMetrics
    from easydel.modules.auto.auto_modeling import (
        AutoEasyDeLConfig,
        AutoEasyDeLModel,
        AutoEasyDeLModelForCausalLM,
        BaseAutoEasyModel,
    )
    from easydel.modules.auto.auto_state import AutoStateForCausalLM, BaseAutoEasyState
    from easydel.modules.gpt2 import GPT2Config, GPT2LMHeadModel, GPT2Model
    from easydel.modules.llama import LlamaConfig, LlamaForCausalLM, LlamaModel
    from easydel.quantization.quantizer import EasyQuantizer
    from easydel.sharding.axes import PartitionAxis
    from easydel.sharding.devices import simulate_devices
    from easydel.sharding.mesh import create_mesh
    from easydel.training.arguments import TrainingArguments
    from easydel.training.callbacks import TrainerCallback
    from easydel.training.trainer import Trainer
    from easydel.utils.enums import (
        AttentionMechanisms,
        EasyDeLBackends,
        EasyDeLGradientCheckPointers,
        EasyDeLPlatforms,
        EasyDeLQuantizationMethods,
        TaskType,
    )
    from easydel.utils.errors import CheckpointError, EasyDeLWarning, UnsupportedError
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__)
