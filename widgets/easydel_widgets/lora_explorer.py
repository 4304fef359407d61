"""What rank do I need? A view of `lora_cost` before training, and of `easydel.lora_spectrum` after it."""

import collections
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ipywidgets

from easydel.analysis.lora_report import LoraCost, LoraReport, has_trained_adapters, lora_cost, lora_spectrum
from easydel.analysis.subject import as_model
from easydel.layers.selection import LayerPattern, as_regex
from easydel.lora.attach import adapters_of
from easydel_widgets import lora_drawing
from easydel_widgets.base import Choices, View
from easydel_widgets.markup import Html
from easydel_widgets.snippets import call, pattern_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_RANK = 16
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


class LoraExplorer(View):
    """Before training, the controls are `rank` and `pattern`, and `.report` is a `LoraCost`.

    With trained adapters they are `budget` (text: "50%", "200K") and `adapter`, and `.report` is a `LoraReport`.
    """

    title = "LoRA"
    question = "Which layers, and what rank do they need?"

    def __init__(
        self,
        model: Any,
        lora_rank: int | None = None,
        lora_pattern: LayerPattern | None = None,
        *,
        budget: float | str | None = None,
    ) -> None:
        super().__init__()
        self.model = as_model(model)
        self.trained = has_trained_adapters(self.model)
        self._ranks: dict[str, int] | None = None
        if self.trained and (lora_rank is not None or lora_pattern is not None):
            raise ValueError("These adapters are trained: give a budget, or explore others on model.remove_lora().")
        if not self.trained and budget is not None:
            raise ValueError("A budget cuts trained adapters, and this model has none. Give lora_rank instead.")
        if self.trained:
            text = f"{budget * 100:.12g}%" if isinstance(budget, float) and budget <= 1 else budget
            entry = ipywidgets.Text("" if text is None else str(text), placeholder="all, or 50%, 200K…")
            self.add("budget", entry, "Parameters to keep", 170, analyse=False)
            self.panel("overview")
            self.panel("maps")
            self.add("adapter", ipywidgets.Dropdown(), "Adapter", 400, analyse=False)
            self.panel("details")
        else:
            self._add_cost_controls(lora_rank, lora_pattern)
        self.start()

    def _add_cost_controls(self, rank: int | None, pattern: LayerPattern | None) -> None:
        """Untrained adapters give the first values."""
        adapters = adapters_of(self.model)
        self._base = self.model.remove_lora() if adapters else self.model
        if rank is None:
            ranks = collections.Counter(layer.adapter.rank for layer in adapters.values())
            rank = max(ranks, key=ranks.__getitem__, default=DEFAULT_RANK)
        if pattern is None and adapters:
            pattern = sorted({str(path[-1]) for path in adapters})
        self.add("rank", ipywidgets.IntText(rank), "Rank", 90)
        entry = ipywidgets.Text(_as_text(pattern), placeholder="every linear layer but the head")
        self.add("pattern", entry.add_class("edw-code"), "Layers (regex)", 400)

    @property
    def rank_pattern(self) -> dict[str, int] | None:
        """The rank that the budget leaves each adapter, if one is set."""
        return self._ranks if self.report else None

    def analyse(self) -> LoraCost | LoraReport:
        if not self.trained:
            return lora_cost(self._base, self["rank"], self["pattern"] or None)
        with self.progress("Decomposing updates") as advance:
            return lora_spectrum(self.model, progress=advance)

    def select(self, report: Any) -> None:
        if self.trained:
            self.offer("adapter", [(path, path) for path in report.table.path])
            self._ranks = report.rank_pattern(_read_budget(self["budget"])) if self["budget"].strip() else None

    def draw(self, report: Any) -> Html | Mapping[str, Html]:
        if not self.trained:
            return lora_drawing.cost(report)
        return {
            "overview": lora_drawing.spectrum(report, self._ranks),
            "maps": lora_drawing.maps(report, self._ranks, self["adapter"]),
            "details": lora_drawing.details(report, self._ranks, self["adapter"]),
        }

    def plot(self, report: Any, figure: "Figure") -> None:
        if self.trained:
            lora_drawing.plot_spectrum(report, self._ranks, self["adapter"], figure)
        else:
            lora_drawing.plot_cost(report, figure)

    def script(self, report: Any) -> str:
        if not self.trained:
            base = "model" if self._base is self.model else "model.remove_lora()"
            return call(f"model = {base}.apply_lora_to_layers", **self._arguments)
        own = dict(zip(report.table.path, report.table["rank"], strict=True))
        cut = {path: rank for path, rank in (self._ranks or {}).items() if rank < own[path]}
        return call("model = model.resize_lora", cut) if cut else "# Every adapter keeps its rank."

    @property
    def _arguments(self) -> dict[str, Any]:
        return {"lora_rank": self["rank"]} | ({"lora_pattern": self["pattern"]} if self["pattern"] else {})

    @property
    def choices(self) -> Choices:
        return {} if self.trained or self._base is not self.model else {"lora": self._arguments}

    def adopt(self, choices: Choices) -> None:
        if (lora := choices.get("lora")) and not self.trained:
            self.set(rank=lora["lora_rank"], pattern=_as_text(lora.get("lora_pattern")))


def _as_text(pattern: LayerPattern | None) -> str:
    return "" if pattern is None else pattern_text(as_regex(pattern))


def _read_budget(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)([%kmb]?)", re.sub(r"[\s,_]", "", text.lower()))
    if not found:
        raise ValueError(f"{text!r} is not a budget. Give a share or a number of parameters, such as 50% or 200K.")
    amount, unit = float(found[1]), found[2]
    if unit == "%":
        return min(amount / 100, 1.0)
    return amount if not unit and amount < 1 else round(amount * _UNITS[unit])
