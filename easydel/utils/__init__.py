"""Small tools that know nothing of models."""

from typing import TYPE_CHECKING

from easydel.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from easydel.quantization.quantizer import EasyQuantizer
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__)
