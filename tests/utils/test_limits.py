import json
import shutil

import pytest

import easydel as ed
from tiny import load


@pytest.mark.parametrize(
    ("family", "key", "limit"),
    [
        ("llama", "num_hidden_layers", 4096),
        ("gpt2", "n_layer", 4096),
        ("gpt2", "num_hidden_layers", 4096),
        ("gemma3_text", "num_hidden_layers", 4096),
        ("smollm3", "num_hidden_layers", 4096),
        ("qwen2", "num_hidden_layers", 4096),
        ("llama", "hidden_size", 2**24),
        ("llama", "vocab_size", 2**24),
        ("mixtral", "num_local_experts", 4096),
        ("llama", "num_labels", 2**20),
        ("llama", "max_position_embeddings", 2**31 - 1),
    ],
)
def test_a_config_cannot_declare_any_size(family, key, limit):
    for size in (limit + 1, 10**12):
        with pytest.raises(ValueError, match=f"is {size}, over the limit of {limit:,}"):
            ed.AutoEasyDeLConfig.from_dict({"model_type": family, key: size})


def test_the_limits_admit_the_largest_real_sizes():
    sizes = {"num_hidden_layers": 4096, "vocab_size": 2**20, "max_position_embeddings": 10_485_760}
    assert ed.AutoEasyDeLConfig.from_dict({"model_type": "llama", **sizes}).num_hidden_layers == 4096


@pytest.mark.parametrize(
    ("declared", "shape", "problem"),
    [(2**62, 1, "over the limit of 100,000,000"), (99_000_000, 1, "cut short"), (None, 2**40, "damaged")],
)
def test_a_safetensors_header_cannot_declare_any_size(llama, tmp_path, declared, shape, problem):
    shutil.copy(llama.folder / "config.json", tmp_path)
    header = json.dumps({"w": {"dtype": "F32", "shape": [shape], "data_offsets": [0, 4 * shape]}}).encode()
    (tmp_path / "model.safetensors").write_bytes((declared or len(header)).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(ed.CheckpointError, match=problem):
        load(tmp_path)
