"""The training loop, for full fine-tuning, LoRA and QLoRA alike: it trains whatever the model hasn't frozen."""

import dataclasses
import inspect
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from easydel.infra.base_state import EasyDeLState
from easydel.infra.placing import check_runnable
from easydel.sharding.activations import mesh_of, no_ambient_mesh
from easydel.sharding.axes import mesh_axes
from easydel.training.arguments import TrainingArguments, as_steps
from easydel.training.callbacks import ProgressBar, TrainerControl, TrainerState
from easydel.training.data import Batches, load_examples
from easydel.training.engine import Engine, uninterrupted
from easydel.training.optimizer import make_optimizer
from easydel.training.run_folder import RunFolder
from easydel.training.step import Batch, StepOptions
from easydel.utils import tree
from easydel.utils.errors import UnsupportedError, warn
from easydel.utils.files import StrPath


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float  # the mean over all steps
    metrics: dict[str, float]


class Trainer:
    """`optimizers` is an optax optimizer, or a function such as `optax.lion` to call with the schedule.

    The model given stays as it is, and `.model` is the trained one. `donate=True` trains in its memory instead.
    """

    @no_ambient_mesh()
    def __init__(
        self,
        model: Any,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: Any = None,
        donate: bool = False,
    ) -> None:
        if not hasattr(model, "chunked_loss"):
            raise UnsupportedError(
                f"The Trainer needs a model with a language-model head, not a {type(model).__name__}. "
                "Load one with AutoEasyDeLModelForCausalLM."
            )
        if not isinstance(args, TrainingArguments | None):
            raise TypeError(f"args must be easydel.TrainingArguments, not {type(args)}.")
        check_runnable(model)
        self.args = args = dataclasses.replace(args) if args else TrainingArguments()
        self.processing_class = processing_class
        self.progress, self.control = TrainerState(), TrainerControl()
        self.callbacks: list[Any] = [] if args.disable_tqdm or jax.process_index() else [ProgressBar()]
        for callback in callbacks or ():
            self.add_callback(callback)

        self._config, self._data_parallel = model.config, _data_parallel(model)
        self._train_batches = None if train_dataset is None else self._batches(train_dataset, training=True)
        self._eval_batches = None if eval_dataset is None else self._batches(eval_dataset, training=False)
        if self._eval_batches is None and args.eval_strategy != "no":
            for name in args.changed("eval_strategy", "eval_steps", "eval_on_start"):
                raise ValueError(f"{name} is set, but there is no eval_dataset.")

        state = _with_float32_masters(model).to_state().replace(seed=args.seed)
        if self._train_batches is not None:
            by_epochs = math.ceil(args.num_train_epochs * len(self._train_batches))
            self.progress.max_steps = args.max_steps if args.max_steps > 0 else by_epochs
            tx, self._schedule = make_optimizer(args, self.progress.max_steps, optimizers)
            state = state.init_tx(tx)
        dtype = "bfloat16" if args.bf16 else None
        options = StepOptions(args.max_grad_norm, args.label_smoothing_factor, dtype, args.gradient_checkpointing)
        self._engine, self._folder = Engine(state, options, donate), RunFolder(args)

    @property
    def model(self) -> Any:
        """The model as trained so far. Further training leaves it as it is."""
        return self._engine.lend_model()

    @property
    def state(self) -> EasyDeLState:
        return self._engine.lend_state()

    @property
    def history(self) -> pd.DataFrame:
        return self.progress.history

    def add_callback(self, callback: Any) -> None:
        self.callbacks.append(callback() if isinstance(callback, type) else callback)

    def remove_callback(self, callback: Any) -> None:
        """Remove this callback, or all of this class."""
        self.callbacks = [own for own in self.callbacks if own is not callback and type(own) is not callback]

    @no_ambient_mesh()
    def train(self, resume_from_checkpoint: StrPath | bool | None = None) -> TrainOutput:
        """Train to the last step: from a checkpoint (True for the latest), or else from where this Trainer is."""
        if self._train_batches is None:
            raise ValueError("The Trainer has nothing to train on. Give it a train_dataset.")
        if resume_from_checkpoint:
            self._engine.state, progress = self._folder.resume(resume_from_checkpoint, self._engine.state, self._data)
            self.progress = dataclasses.replace(progress, max_steps=self.progress.max_steps)
        elif self._folder.saves and not self.progress.global_step:
            self._folder.claim()
        progress, start = self.progress, time.perf_counter()
        self.control = TrainerControl()
        try:
            self._notify("on_train_begin")
            if self.args.eval_on_start and not progress.global_step:
                self.evaluate()
            self._loop(self._train_batches)
        finally:
            self._notify("on_train_end")
        loss = float(np.mean(progress.losses)) if progress.losses else math.nan
        metrics = {"train_loss": loss, "train_runtime": time.perf_counter() - start, "epoch": progress.epoch}
        return TrainOutput(progress.global_step, loss, metrics)

    def _loop(self, batches: Batches) -> None:
        progress, engine = self.progress, self._engine
        upcoming, tokens, seconds = self._batch(batches, progress.global_step), 0, 0.0
        while progress.global_step < progress.max_steps and not self.control.should_training_stop:
            batch, size = upcoming
            engine.prepare(batch)
            start = time.perf_counter()
            with uninterrupted():
                metrics = engine.step(batch)
                upcoming = self._batch(batches, progress.global_step + 1)  # while the devices work
                loss, grad_norm = map(float, metrics)
                self._count_step(loss, grad_norm, len(batches))
            tokens, seconds = tokens + size, seconds + time.perf_counter() - start

            self._plan_after_step(ends_epoch=progress.global_step % len(batches) == 0)
            if self.control.should_log:
                self._log_training(grad_norm, tokens / seconds)
                tokens, seconds = 0, 0.0
            if self.control.should_evaluate:
                self.evaluate()
            if self.control.should_save or (self._folder.saves and self._is_last_step):
                self.save_checkpoint()

    def _count_step(self, loss: float, grad_norm: float, steps_per_epoch: int) -> None:
        progress = self.progress
        if not math.isfinite(loss + grad_norm):
            raise FloatingPointError(
                f"Step {progress.global_step + 1} is not finite: its loss is {loss} and its gradient's norm "
                f"{grad_norm}. It was not applied or saved, and trainer.model is the model before it. Try a lower "
                "learning_rate or more warm-up, and bfloat16 rather than float16."
            )
        progress.losses.append(loss)
        progress.global_step += 1
        progress.epoch = progress.global_step / steps_per_epoch

    def _plan_after_step(self, ends_epoch: bool) -> None:
        args, progress, control = self.args, self.progress, self.control

        def due(strategy: str, every: float) -> bool:
            by_steps = strategy == "steps" and progress.global_step % as_steps(every, progress.max_steps) == 0
            return by_steps or (strategy == "epoch" and ends_epoch)

        evaluation = args.eval_strategy or ("steps" if args.eval_steps else "at the end")
        first = args.logging_first_step and progress.global_step == 1
        control.should_log = first or due(args.logging_strategy, args.logging_steps)
        control.should_evaluate = due(evaluation, args.eval_steps or args.logging_steps)
        control.should_save = self._folder.saves and due(args.save_strategy, args.save_steps)
        self._notify("on_step_end")
        if ends_epoch:
            self._notify("on_epoch_end")
        if self._is_last_step:
            self.control.should_log |= args.logging_strategy != "no"
            self.control.should_evaluate |= evaluation != "no" and self._eval_batches is not None

    @property
    def _is_last_step(self) -> bool:
        return self.progress.global_step == self.progress.max_steps or self.control.should_training_stop

    @no_ambient_mesh()
    def evaluate(self, eval_dataset: Any = None) -> dict[str, float]:
        """The mean loss and next-token accuracy over the tokens that count, without dropout."""
        batches = self._eval_batches if eval_dataset is None else self._batches(eval_dataset, training=False)
        if batches is None:
            raise ValueError("There is nothing to evaluate on. Give an eval_dataset, here or to the Trainer.")
        loss, count, hits = self._engine.evaluate(batches)
        metrics = {"eval_loss": float(loss / count), "eval_accuracy": float(hits / count)}
        self._log(metrics)
        self._notify("on_evaluate", metrics=metrics)
        return metrics

    @no_ambient_mesh()
    def save_checkpoint(self) -> str:
        """Write `output_dir/checkpoint-<step>` now, and give its path."""
        if not self.progress.global_step:
            raise ValueError("There is nothing to resume before the first step. Save the model with save_pretrained.")
        folder = str(self._folder.save(self._engine.state, self.progress, self._data))
        self._notify("on_save", checkpoint=folder)
        return folder

    def _log_training(self, grad_norm: float, tokens_per_second: float) -> None:
        progress = self.progress
        since = max((int(logs["step"]) for logs in progress.log_history if "loss" in logs), default=0)
        rate = {} if self._schedule is None else {"learning_rate": float(self._schedule(progress.global_step - 1))}
        loss = float(np.mean(progress.losses[since:]))
        self._log({"loss": loss, **rate, "grad_norm": grad_norm, "tokens_per_second": tokens_per_second})

    def _log(self, figures: dict[str, float]) -> None:
        logs = {"step": self.progress.global_step, "epoch": self.progress.epoch, **figures}
        self.progress.log_history.append(logs)
        self._notify("on_log", logs=dict(logs))

    def _notify(self, event: str, **details: Any) -> None:
        for hook in filter(None, (getattr(callback, event, None) for callback in self.callbacks)):
            # Handing out the model costs a copy of what is trained, so only hooks that ask get it.
            model = {"model": self.model} if "model" in inspect.signature(hook).parameters else {}
            hook(self.args, self.progress, self.control, trainer=self, **model, **details)

    # The data

    def _batches(self, dataset: Any, training: bool) -> Batches:
        args, config = self.args, self._config
        length = args.max_length or min(1024, config.max_position_embeddings)
        if length > (config.learned_positions or length):
            raise ValueError(f"max_length is {length}, but this model has only {config.learned_positions} positions.")
        examples = load_examples(
            dataset,
            self.processing_class,
            max_length=length,
            vocab_size=config.vocab_size,
            text_field=args.dataset_text_field,
            name="train_dataset" if training else "eval_dataset",
        )
        if not training:
            rows = args.per_device_eval_batch_size * self._data_parallel
            return Batches(examples, rows, max_length=length, packing=args.packing, shuffle=False)
        rows = args.per_device_train_batch_size * self._data_parallel * args.gradient_accumulation_steps
        seed = args.seed if args.data_seed is None else args.data_seed
        order = {"packing": args.packing, "shuffle": args.shuffle, "seed": seed, "drop_last": args.dataloader_drop_last}
        # All that decides which rows a step sees. A checkpoint records it, since resuming needs the same.
        self._data = {"rows_per_step": rows, "max_length": length, **order, "train_dataset": examples.fingerprint}
        return Batches(examples, rows, max_length=length, **order)  # type: ignore[arg-type]

    def _batch(self, batches: Batches, step: int) -> tuple[Batch, int]:
        """A step's microbatches on the devices, and the number of real tokens in them."""
        rows = batches.get(*divmod(step, len(batches)))
        shape = (self.args.gradient_accumulation_steps, -1, rows["input_ids"].shape[1])
        batch = self._engine.place({name: array.reshape(shape) for name, array in rows.items()})
        return batch, int(rows["attention_mask"].sum())


def _data_parallel(model: Any) -> int:
    """How many devices split a batch between them."""
    mesh = mesh_of(model)
    axes = () if mesh.empty else mesh_axes(model.config.partition_axis.batch_axis, mesh.axis_names, "partition_axis")
    return math.prod(mesh.shape[axis] for axis in axes)


def _with_float32_masters(model: Any) -> Any:
    """Small updates would be rounded away in 16 bits. Frozen weights stay as they are."""
    if not tree.find(model, tree.TRAINED):
        raise ValueError("All of this model's weights are frozen. Add adapters with apply_lora_to_layers.")
    if not tree.find(model, tree.Frozen):
        return model.to_dtype(jnp.float32)
    if not tree.find(model, tree.ADAPTER):
        warn("Quantized weights are frozen, so only the others will train. For QLoRA, call apply_lora_to_layers first.")
    return tree.map_values(lambda _, value: value.astype(jnp.float32), model, tree.TRAINED)
