"""The four explorers as tabs on one model, ending in one script."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from easydel.analysis.subject import as_model
from easydel.utils import tree
from easydel.utils.text import did_you_mean
from easydel_widgets import markup
from easydel_widgets.base import STYLE, Choices, Shown, View, as_text
from easydel_widgets.lora_explorer import LoraExplorer
from easydel_widgets.markup import Html, tag
from easydel_widgets.mesh_explorer import MeshExplorer
from easydel_widgets.quantization_explorer import QuantizationExplorer
from easydel_widgets.sharding_explorer import ShardingExplorer

TABS = {"mesh": "Mesh", "sharding": "Sharding", "quantization": "Quantization", "lora": "LoRA"}


class Workbench(Shown):
    """Takes `MeshExplorer`'s arguments. `bench["sharding"]` opens a tab and gives its view.

    The mesh tab holds the plan. A change in another tab goes into that plan, and a tab takes the plan over when it
    is opened, so nothing is computed for a tab that isn't looked at. `.code` is the plan's script.
    """

    def __init__(self, model: Any, hardware: Any = None, *args: Any, **settings: Any) -> None:
        self.model = as_model(model)
        self._has_weights = not tree.is_abstract(self.model)
        self._mesh = MeshExplorer(model, hardware or ("local" if self._has_weights else "v5e-8"), *args, **settings)
        self._mesh.show("model", when=False)
        self._views: dict[str, View] = {}
        self._seen: dict[str, Choices] = {}
        rules = settings.get("partition_rules")
        self._rules = list(self.model.config.partition_rules or ()) if rules is None else rules
        self._adopting = False
        self._changes_adapters = False  # the model's own, for which a plan has no setting

        self._pages = {name: ipywidgets.VBox() for name in TABS}
        self.tabs = ipywidgets.Tab(list(self._pages.values()))
        for index, title in enumerate(TABS.values()):
            self.tabs.set_title(index, title)
        self.tabs.observe(lambda _: self._open(self.tab), "selected_index")
        self._use = ipywidgets.Button(description="Use this tab's settings", layout={"width": "auto"})
        self._use.on_click(lambda _: self.use(self.tab))
        self._script = ipywidgets.HTML()
        actions = ipywidgets.Box([self._use]).add_class("edw-controls")
        header = ipywidgets.HTML(markup.join(STYLE, self._header()))
        self.widget = ipywidgets.VBox([header, self.tabs, actions, self._script])
        self.widget.add_class("edw").add_class("edw-view")
        self._install("mesh", self._mesh)
        self._show_script()

    @property
    def tab(self) -> str:
        """The name of the tab that is open."""
        return list(TABS)[self.tabs.selected_index or 0]

    def __getitem__(self, name: str) -> Any:
        if name not in TABS:
            raise KeyError(f"There is no tab {name!r}, only {', '.join(TABS)}.{did_you_mean(name, TABS)}")
        self.tabs.selected_index = list(TABS).index(name)
        if name not in self._views:
            raise ValueError(_NEEDS_WEIGHTS)
        return self._views[name]

    def use(self, name: str) -> None:
        """Put a tab's settings into the plan as they stand. Changing one of its controls does that too."""
        view = self[name]
        if view is not self._mesh and view.error is None:
            self._carry(view.choices)
            self._changes_adapters |= name == "lora" and not view.choices
        self._show_script()

    @property
    def report(self) -> Any:
        """The plan."""
        return self._mesh.report

    def figure(self) -> Any:
        """The open tab's figure."""
        return self[self.tab].figure()

    @property
    def code(self) -> str:
        """One script for every tab's decision. It raises while the plan or the open tab has bad input."""
        if self.tab in self._views:
            self._views[self.tab].report  # noqa: B018
        script = self._mesh.code
        return _before_training(script, self._views["lora"].code) if self._changes_adapters else script

    def _plan(self) -> Choices:
        if self._mesh.error is not None:
            return {}
        return {**self._mesh.choices, "dtype": self._mesh.report.job.param_dtype, "partition_rules": self._rules}

    def _open(self, name: str) -> None:
        makers: dict[str, Callable[[Any], View]] = {
            "sharding": ShardingExplorer,
            "quantization": QuantizationExplorer,
            "lora": LoraExplorer,
        }
        if name == "quantization" and not self._has_weights:
            self._pages[name].children = (ipywidgets.HTML(as_text(markup.notice(_NEEDS_WEIGHTS, tone="info"))),)
        elif name in makers:
            if name not in self._views:
                opening = markup.notice(tag("progress"), " Opening…", tone="info")
                self._pages[name].children = (ipywidgets.HTML(as_text(opening)),)
                self._install(name, makers[name](self.model))
            self._adopting = True
            try:
                self._views[name].adopt(self._plan())
            finally:
                self._adopting = False
        self._show_script()

    def _install(self, name: str, view: View) -> None:
        self._views[name] = view
        view.embed()
        self._pages[name].children = (view.widget,)
        self._seen[name] = view.choices if view.error is None else {}
        view.on_change(lambda _: self._changed(name))

    def _changed(self, name: str) -> None:
        view = self._views[name]
        if view.error is None:
            seen: Any = self._seen[name]
            self._seen[name] = view.choices
            news: Any = {key: value for key, value in view.choices.items() if seen.get(key) != value}
            if news and view is not self._mesh and not self._adopting:
                self._carry(news)
            self._changes_adapters |= name == "lora" and not view.choices and not self._adopting
        self._show_script()

    def _carry(self, choices: Choices) -> None:
        self._rules = choices.get("partition_rules", self._rules)
        if choices.get("lora"):
            self._mesh.set(workload="lora")
        self._mesh.adopt(choices)

    def _show_script(self) -> None:
        idle = self.tab not in ("quantization", "lora") or self.tab not in self._views
        self._use.layout.display = "none" if idle else None
        try:
            body = tag("pre", self.code)
        except ValueError as error:
            body = markup.notice(f"There is no script until this is fixed: {error}", tone="bad")
        self._script.value = as_text(markup.section("Script", "What all the tabs have decided.", body))

    def _header(self) -> Html:
        return as_text(tag("h3", "Workbench"), tag("p", markup.muted("A change in one tab carries over to the rest.")))

    def static(self) -> Html:
        return markup.join(self._header(), self._views.get(self.tab, self._mesh).static(), Html(self._script.value))

    def __repr__(self) -> str:
        return f"Workbench on {self._mesh!r}"


_NEEDS_WEIGHTS = "Measuring quantization needs the weights: load the model first. The mesh tab plans its size without."


def _before_training(script: str, step: str) -> str:
    """The plan's script with a step put in once the model is ready."""
    model, marker, training = script.partition("\nargs = ")
    return f"{model}\n{step}{marker}{training}"
