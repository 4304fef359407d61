import socket
import subprocess
import sys

import pytest

import easydel as ed
from easydel.checkpoints.state_arrays import fingerprint

HOST = """
import sys, jax, numpy as np
rank, address, model, output_dir = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import easydel as ed
from easydel.checkpoints.state_arrays import fingerprint

model = ed.AutoEasyDeLModelForCausalLM.from_pretrained(model, auto_shard_model=True, verbose=False)
rows = [{"input_ids": row} for row in np.random.default_rng(0).integers(0, 257, (8, 8)).tolist()]
args = ed.TrainingArguments(output_dir, max_steps=2, save_steps=1, per_device_train_batch_size=2, disable_tqdm=True)
model = model.apply_lora_to_layers(2, "down_proj")
ed.Trainer(model, args, train_dataset=rows).train()
resumed = ed.Trainer(model, args, train_dataset=rows)
resumed.train(output_dir + "/checkpoint-1")
print(fingerprint(resumed.model))
"""


@pytest.mark.full
def test_two_hosts_train_save_and_resume(llama, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", HOST, str(rank), address, llama.folder, tmp_path] for rank in range(2)]
    hosts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        printed = [host.communicate(timeout=240)[0].split()[-1:] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    opened = ed.AutoStateForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert printed == [[fingerprint(opened.model)]] * 2
