"""The Trainer's LoRA step beside transformers + PEFT on torch."""

import tempfile
from collections.abc import Iterator

import numpy as np
import peft
import torch
import transformers
from timing import MODEL, Race, compilations, race

import easydel as ed

RANK, TARGETS, BATCH, LENGTH, RATE = 8, ["q_proj", "v_proj"], 4, 128, 1e-4


class OneStep(ed.TrainerCallback):
    """Makes each `train()` take a single step, with all of the loop's own work."""

    def on_step_end(self, args: object, state: object, control: ed.training.TrainerControl, **kwargs: object) -> None:
        control.should_training_stop = True


def lora(rounds: int) -> Iterator[Race]:
    ids = torch.tensor(np.random.default_rng(0).integers(3, 49152, (BATCH, LENGTH)))
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=TARGETS)).train()
    weights = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(weights, RATE, weight_decay=0), []

    def torch_step() -> None:
        loss = theirs(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    with tempfile.TemporaryDirectory() as adapter:
        theirs.save_pretrained(adapter)
        ours = ed.AutoEasyDeLModelForCausalLM.from_pretrained(MODEL, verbose=False).load_adapter(adapter)
    args = ed.TrainingArguments(
        max_steps=100,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        disable_tqdm=True,
    )
    trainer = ed.Trainer(ours, args, train_dataset=[{"input_ids": row} for row in ids.tolist()], callbacks=[OneStep])

    torch_step()  # as many steps as ours, whose first one compiles
    with compilations() as programs:
        result = race(f"LoRA step, rank {RANK} on q and v, {BATCH} × {LENGTH}", trainer.train, torch_step, rounds)
    np.testing.assert_allclose(trainer.progress.losses, losses, atol=1e-3, rtol=0)
    assert programs.count("jit(train_step)") == 1, programs
    yield result
