"""Compiled code from one process to the next, on whichever JAX is installed."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
import jax, numpy as np
from jax.sharding import Mesh, PartitionSpec as P
import easydel as ed
from easydel.utils import cache_compiles, cjit, compile_function, load_compiled_fn, save_compiled_fn

folder, first = sys.argv[1], sys.argv[2] == "first"
mesh = Mesh(np.array(ed.simulate_devices(8)[5:1:-1]), ("d",))
x, events = np.arange(8, dtype=np.float32), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event.split("/")[-1]))

if first:
    save_compiled_fn(folder, compile_function(lambda x: {"y": x - x.sum()}, (x,), {}, mesh, (P("d"),), P("d")))
y = load_compiled_fn(folder)(x)["y"]
assert (np.asarray(y) == x - 28).all() and y.sharding.spec == P("d") and y.sharding.mesh == mesh

add = cache_compiles("add")(lambda x: x + step)
for step in (1, 100) if first else (100, 1):
    assert (np.asarray(add(x)) == x + step).all()
assert (np.asarray(cjit(lambda y: y[::-1])(y)) == x[::-1] - 28).all()
assert ("backend_compile_duration" in events) == first

ed.enable_compilation_cache(folder)
sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
plain = ed.LlamaForCausalLM.lazy_init(ed.LlamaConfig(**sizes))
model = plain.merge_params_dict(plain.split_params_dict(lambda s: np.random.default_rng(0).normal(size=s.shape)))
print(np.asarray(model(np.array([[1, 2, 3]])).logits).sum())
assert ("cache_misses" in events) == first and (first or "cache_hits" in events)
"""


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    env, printed = os.environ | {"EASYDEL_CACHE_DIR": str(tmp_path)}, []
    for turn in ("first", "second"):
        done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, turn], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        printed.append(float(done.stdout))
    assert printed[0] == printed[1]
