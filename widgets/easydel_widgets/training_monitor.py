"""How is the run going? A live view of a `Trainer`'s history."""

import time
from typing import TYPE_CHECKING, Any

import ipywidgets
import numpy as np
import pandas as pd

from easydel.training.callbacks import TrainerCallback, TrainerControl, TrainerState
from easydel_widgets import charts, markup
from easydel_widgets.base import View
from easydel_widgets.charts import Axis, Plot
from easydel_widgets.markup import Html, tag
from easydel_widgets.theme import BLUE, GREEN, GREY, ORANGE, PINK, SKY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REDRAW_SECONDS = 0.5
MOST_POINTS = 600
# Each chart's curves: the history's column, its name and its colour.
_CHARTS = {
    "Loss": (("loss", "training", BLUE), ("eval_loss", "evaluation", ORANGE)),
    "Learning rate": (("learning_rate", "learning rate", GREEN),),
    "Gradient norm": (("grad_norm", "gradient norm", PINK),),
    "Tokens a second": (("tokens_per_second", "tokens a second", SKY),),
}


class TrainingMonitor(View, TrainerCallback):
    """Give it a `Trainer`, or put it in one's `callbacks`, and display it before `train()`. `.report` is the history.

    The control `scale` ("linear" or "log") is the loss axis's.
    """

    title = "Training"
    question = "How is the run going?"

    def __init__(self, trainer: Any = None) -> None:
        super().__init__()
        if trainer is not None and not isinstance(getattr(trainer, "progress", None), TrainerState):
            raise TypeError(f"TrainingMonitor watches an easydel.Trainer, not a {type(trainer).__name__}.")
        self._state = TrainerState() if trainer is None else trainer.progress
        self._running, self._drawn_at = False, 0.0
        self._display: Any = None
        self.add("scale", ipywidgets.Dropdown(options=["linear", "log"]), "Loss axis", 100, analyse=False)
        self.start()
        if trainer is not None:
            trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._running = True
        self._follow(state, now=True)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._follow(state, now=False)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._follow(state, now=not self._running)

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._running = False
        self._follow(state, now=True)

    def _follow(self, state: TrainerState, now: bool) -> None:
        """Redraws are spaced out, so that quick steps don't wait for them."""
        self._state, self._stale = state, True
        if now or time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self.refresh()
            self._drawn_at = time.monotonic()
            if self._display is not None and not self._running:
                self._display.update(self._repr_mimebundle_(), raw=True)

    def _ipython_display_(self) -> None:
        """Keep a handle on the output, so that the saved notebook holds the finished curves and not the empty ones."""
        from IPython.display import display

        self._display = display(self._repr_mimebundle_(), raw=True, display_id=True)

    def analyse(self) -> pd.DataFrame:
        return self._state.history

    def draw(self, report: pd.DataFrame) -> Html:
        state = self._state
        if not state.global_step and report.empty:
            return markup.notice("Waiting for the first step.", tone="info")
        status = "running" if self._running else "finished" if state.global_step >= state.max_steps else "stopped"
        figures: list[tuple[object, object]] = [(f"{state.global_step:,} of {state.max_steps:,}", f"steps, {status}")]
        for column, name in (
            ("loss", "loss"),
            ("eval_loss", "evaluation loss"),
            ("tokens_per_second", "tokens a second"),
        ):
            if len(values := report[column].dropna()):
                figures.append(
                    (f"{values.iloc[-1]:,.0f}" if values.iloc[-1] >= 1000 else f"{values.iloc[-1]:.4g}", name)
                )
        bar = tag("p", charts.bar([(state.global_step, BLUE)], state.max_steps, width=940))
        loss, rate, norm, speed = (self._chart(report, title) for title in _CHARTS)
        return markup.join(markup.stats(*figures), bar, markup.columns(loss, rate), markup.columns(norm, speed))

    def _chart(self, history: pd.DataFrame, title: str) -> Html:
        log = title == "Loss" and self["scale"] == "log"
        curves = {(name, color): history.set_index("step")[column] for column, name, color in _CHARTS[title]}
        if title == "Loss":
            steps = pd.Series(self._state.losses, range(1, len(self._state.losses) + 1), dtype=float)
            curves = {("each step", GREY): steps} | curves
        curves = {
            key: _thinned(values[np.isfinite(values) & (values > 0 if log else True)]) for key, values in curves.items()
        }
        curves = {key: values for key, values in curves.items() if len(values)}
        if not curves:
            return markup.section(title, "Nothing is logged yet.")
        low, high = min(values.min() for values in curves.values()), max(values.max() for values in curves.values())
        across = Axis("step", 0, max(self._state.max_steps, 1), whole=True)
        up = Axis("loss (log scale)" if log else title.lower(), low if title == "Loss" else 0, high, log=log)
        plot = Plot(across, up, height=180)
        for (name, color), values in curves.items():
            faint = {"stroke_width": 1, "opacity": 0.6} if color == GREY else {}
            plot.curve(values.index, values, color, **faint)
            for step, value in zip(values.index, values, strict=True) if len(values) <= 30 and not faint else ():
                plot.dot(step, value, color, f"{name} at step {step}: {value:.4g}", radius=2.5)
        return markup.section(
            title, None, plot.render(), charts.legend(dict(curves.keys())) if title == "Loss" else None
        )

    def plot(self, report: pd.DataFrame, figure: "Figure") -> None:
        figure.set_size_inches(10, 6)
        for axes, (title, curves) in zip(figure.subplots(2, 2).flat, _CHARTS.items(), strict=True):
            for column, name, color in curves:
                logged = report.dropna(subset=column)
                axes.plot(logged.step, logged[column], color=color, label=name, marker="." if len(logged) <= 30 else "")
            axes.set(title=title, xlabel="step")
        figure.axes[0].set_yscale(self["scale"])
        figure.axes[0].legend(frameon=False)

    def script(self, report: pd.DataFrame) -> str:
        return ""

    def __repr__(self) -> str:
        return f"TrainingMonitor: step {self._state.global_step} of {self._state.max_steps}"


def _thinned(values: pd.Series) -> pd.Series:
    """The lowest and highest point of each stretch, so that a long run's picture is small and keeps its spikes."""
    if len(values) <= MOST_POINTS:
        return values
    stretches = values.groupby(np.arange(len(values)) * (MOST_POINTS // 2) // len(values))
    return values.loc[sorted({*stretches.idxmin(), *stretches.idxmax()})]
