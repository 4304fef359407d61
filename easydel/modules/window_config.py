"""The config of a Llama relative in which some layers see only a window of recent positions."""

from collections.abc import Sequence

from easydel.modules.llama import LlamaConfig
from easydel.utils.errors import UnsupportedError

FULL, SLIDING = "full_attention", "sliding_attention"


class WindowConfig(LlamaConfig):
    """`layer_types` says which layers slide. Older files lack it, and each family has its rule for those."""

    sliding_window: int | None = 4096
    layer_types: Sequence[str] | None = None

    def slides_by_default(self, depth: int) -> bool:
        raise NotImplementedError

    def slides(self, depth: int) -> bool:
        return self.slides_by_default(depth) if self.layer_types is None else self.layer_types[depth] == SLIDING

    def window_at(self, depth: int) -> int | None:
        return self.sliding_window if self.slides(depth) else None

    def require_one_per_layer(self, name: str) -> None:
        if (values := getattr(self, name)) is not None and len(values) != self.num_hidden_layers:
            raise ValueError(
                f"The config's {name} has {len(values)} entries, but num_hidden_layers is {self.num_hidden_layers}. "
                f"Give one for each layer, or {name}=None for the family's usual pattern."
            )

    def check(self) -> None:
        super().check()
        self.require_one_per_layer("layer_types")
        for kind in set(self.layer_types or ()) - {FULL, SLIDING}:
            raise UnsupportedError(f"layer_types holds {kind!r}, which is not supported. These are: {FULL}, {SLIDING}.")
        for depth in filter(self.slides, range(self.num_hidden_layers)):
            if (self.window_at(depth) or 0) < 1:
                raise ValueError(
                    f"Layer {depth} is {SLIDING}, but the config has no window for it. Set sliding_window to 1 or "
                    "more (and use_sliding_window=True, where the family has it), or change layer_types."
                )
