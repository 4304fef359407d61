"""XLM-RoBERTa (Conneau et al., 2019): RoBERTa, trained on a hundred languages."""

from easydel.infra.factory import TaskType, register_config, register_module
from easydel.modules.roberta import RobertaConfig, RobertaForSequenceClassification, RobertaModel


@register_config("xlm-roberta")
class XLMRobertaConfig(RobertaConfig):
    vocab_size: int = 30522


@register_module(TaskType.BASE_MODULE, XLMRobertaConfig)
class XLMRobertaModel(RobertaModel):
    pass


@register_module(TaskType.SEQUENCE_CLASSIFICATION, XLMRobertaConfig)
class XLMRobertaForSequenceClassification(RobertaForSequenceClassification):
    trunk_class = XLMRobertaModel
