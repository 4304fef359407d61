"""The notebook views, which live in `easydel_widgets`."""

from typing import TYPE_CHECKING

from easydel.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from easydel_widgets.array_tiles import tile_figure as tile_figure
    from easydel_widgets.lora_explorer import LoraExplorer as LoraExplorer
    from easydel_widgets.mesh_explorer import MeshExplorer as MeshExplorer
    from easydel_widgets.quantization_explorer import QuantizationExplorer as QuantizationExplorer
    from easydel_widgets.sharding_explorer import ShardingExplorer as ShardingExplorer
    from easydel_widgets.training_monitor import TrainingMonitor as TrainingMonitor
    from easydel_widgets.workbench import Workbench as Workbench
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__)
