import numpy as np
import pandas as pd
import pytest

import easydel as ed
from easydel.training.callbacks import TrainerControl, TrainerState
from easydel.widgets import TrainingMonitor
from easydel_widgets import training_monitor


def test_it_follows_a_run(small, tmp_path, monkeypatch):
    monkeypatch.setattr(training_monitor, "REDRAW_SECONDS", 0)
    rows = [{"input_ids": row} for row in np.random.default_rng(0).integers(0, 128, (8, 8)).tolist()]
    args = ed.TrainingArguments(
        tmp_path, max_steps=4, logging_steps=1, eval_steps=2, save_strategy="no", disable_tqdm=True
    )
    early, pictures = TrainingMonitor(), []
    trainer = ed.Trainer(small.apply_lora_to_layers(2), args, train_dataset=rows, eval_dataset=rows, callbacks=[early])
    view = TrainingMonitor(trainer)
    view.on_change(lambda view: pictures.append(view.html))
    assert "Waiting" in view.html
    trainer.train()
    assert any("<b>2 of 4</b>" in picture and "running" in picture for picture in pictures)
    for monitor in (view, early, TrainingMonitor(trainer)):
        pd.testing.assert_frame_equal(monitor.report, trainer.history)
        assert "finished" in monitor.html and f"<b>{trainer.history.eval_loss.iloc[-1]:.4g}</b>" in monitor.html
    loss, rate, *_ = view.set(scale="log").figure().axes
    assert loss.get_yscale() == "log" and view.html.count("<polyline") == 6
    np.testing.assert_array_equal(rate.lines[0].get_ydata(), trainer.history.learning_rate)
    assert len(loss.lines[1].get_xdata()) == 2


def test_a_long_run_stays_small_and_keeps_its_spike():
    losses = np.linspace(3, 1, 20_000)
    losses[12_345] = 100
    logs = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    view = TrainingMonitor()
    view.on_train_end(None, TrainerState(20_000, 30_000, 1.0, logs, list(losses)), TrainerControl())
    assert len(view.html) < 50_000 and ">100</text>" in view.html and "stopped" in view.html
    assert ">3</text>" not in view.html and ">3</text>" in view.set(scale="log").html


def test_only_a_trainer_can_be_watched(small):
    with pytest.raises(TypeError, match="watches an easydel"):
        TrainingMonitor(small)
