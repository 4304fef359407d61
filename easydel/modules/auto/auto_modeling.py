"""Every Auto class, under the import path that scripts use."""

from easydel.modules.auto.auto_model import (
    AutoEasyDeLConfig,
    AutoEasyDeLModel,
    AutoEasyDeLModelForCausalLM,
    AutoEasyDeLModelForImageTextToText,
    AutoEasyDeLModelForSeq2SeqLM,
    AutoEasyDeLModelForSequenceClassification,
    AutoEasyDeLModelForSpeechSeq2Seq,
    AutoEasyDeLModelForZeroShotImageClassification,
    BaseAutoEasyModel,
)
from easydel.modules.auto.auto_state import (
    AutoStateForCausalLM,
    AutoStateForImageSequenceClassification,
    AutoStateForImageTextToText,
    AutoStateForSeq2SeqLM,
    AutoStateForSequenceClassification,
    AutoStateForSpeechSeq2Seq,
    AutoStateForZeroShotImageClassification,
    BaseAutoEasyState,
)

__all__ = [
    "AutoEasyDeLConfig",
    "AutoEasyDeLModel",
    "AutoEasyDeLModelForCausalLM",
    "AutoEasyDeLModelForImageTextToText",
    "AutoEasyDeLModelForSeq2SeqLM",
    "AutoEasyDeLModelForSequenceClassification",
    "AutoEasyDeLModelForSpeechSeq2Seq",
    "AutoEasyDeLModelForZeroShotImageClassification",
    "AutoStateForCausalLM",
    "AutoStateForImageSequenceClassification",
    "AutoStateForImageTextToText",
    "AutoStateForSeq2SeqLM",
    "AutoStateForSequenceClassification",
    "AutoStateForSpeechSeq2Seq",
    "AutoStateForZeroShotImageClassification",
    "BaseAutoEasyModel",
    "BaseAutoEasyState",
]
