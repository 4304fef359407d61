"""Watching and steering a run, with transformers' hooks."""

import dataclasses
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

HISTORY_COLUMNS = ("step", "epoch", "loss", "eval_loss", "learning_rate", "grad_norm", "tokens_per_second")


@dataclasses.dataclass
class TrainerState:
    """How far a run has come. `log_history` holds the `logs` of each `on_log`, with their `step` and `epoch`."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    log_history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)  # of every step so far

    @property
    def history(self) -> pd.DataFrame:
        """A row for each step that was logged or evaluated, with NaN for what wasn't measured there."""
        rows: dict[float, dict[str, float]] = {}
        for logs in self.log_history:
            rows.setdefault(logs["step"], {}).update(logs)
        return pd.DataFrame(list(rows.values()), columns=list(HISTORY_COLUMNS), dtype=float).astype({"step": int})


@dataclasses.dataclass
class TrainerControl:
    """What the Trainer does next. A hook may change any of these."""

    should_training_stop: bool = False
    should_log: bool = False
    should_evaluate: bool = False
    should_save: bool = False


class TrainerCallback:
    """Override the hooks you need. `kwargs` holds `trainer`; a hook that names a `model` argument gets that too."""

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """Before the first step, and after a checkpoint was restored."""

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """After each update, before logging, evaluating and saving."""

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """After `on_step_end` of an epoch's last step."""

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """`logs=` holds `step`, `epoch`, and either training's figures or evaluation's."""

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """`metrics=` holds what `Trainer.evaluate` returns."""

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """`checkpoint=` is the folder just written."""

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """When the run ends, also by an interrupt or an error."""


class ProgressBar(TrainerCallback):
    def __init__(self) -> None:
        self.bar: Any = None
        self.shown: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.shown["loss"] = f"{state.losses[-1]:.4g}"
        self.bar.set_postfix(self.shown, refresh=False)
        self.bar.update()

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.shown["eval_loss"] = f"{kwargs['metrics']['eval_loss']:.4g}"
        if self.bar is not None:
            self.bar.set_postfix(self.shown)

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
