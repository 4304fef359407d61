"""The `easydel` command on whichever stack is installed, with no torch. Most commands run in this process."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import easydel as ed
from easydel.cli import main

WORDS = ["<unk>", "</s>", *"abcdefghijklmn"]
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    lazy = ed.LlamaForCausalLM.lazy_init(ed.LlamaConfig(**SIZES))
    lazy.merge_params_dict(lazy.split_params_dict(lambda s: random.normal(0, 0.5, s.shape))).save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder


@pytest.fixture
def easydel(capsys):
    def run(*words):
        status, (out, err) = main(list(map(str, words))), capsys.readouterr()
        assert status == 0, err
        return out

    return run


def script(*words, cwd):
    command = Path(sysconfig.get_path("scripts"), "easydel")
    return subprocess.run([command, *words], capture_output=True, text=True, cwd=cwd, timeout=300)


def test_the_installed_script(tmp_path):
    assert script("--version", cwd=tmp_path).stdout == f"easydel {ed.__version__}\n"
    assert "finetune" in script("--help", cwd=tmp_path).stdout
    wrong = script("quantise", cwd=tmp_path)
    assert (wrong.returncode, wrong.stdout, wrong.stderr.count("\n")) == (2, "", 1)
    assert "Did you mean 'quantize'?" in wrong.stderr
    assert script("notebooks", "lessons", cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "lessons/01_quickstart.ipynb").read_bytes())["cells"]
    quick = "import sys; from easydel.cli import main; main(['plan', '--help']); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", quick], capture_output=True, cwd=tmp_path).returncode == 0


def test_plan_and_inspect(easydel, folder):
    planned = json.loads(easydel("plan", folder, "--hardware", "v5e-4", "--seq-len", 16, "--json"))
    assert (planned["fits"], planned["num_parameters"]) == (True, 3120)
    assert "3.1K parameters" in easydel("inspect", folder, "--mesh", "fsdp=2,tp=2")


def test_quantize_finetune_export_and_generate(easydel, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "7 of 12 tensors in nf4" in easydel("quantize", folder, "--out", "nf4", "--method", "nf4")
    Path("data.txt").write_text("a b c d e f\n" * 8)
    settings = "model: nf4\ntrain_dataset: data.txt\noutput_dir: run\nlearning_rate: 2e-2\nmax_steps: 1\nlora_rank: 8"
    Path("run.yaml").write_text(settings)
    assert "Trained 60 steps" in easydel("finetune", "run.yaml", "--max-steps", 60, "--per_device_train_batch_size", 1)
    easydel("export", "run", "--out", "folded", "--fold")
    assert easydel("generate", "folded", "--prompt", "a b", "--max-new-tokens", 3).split() == ["c", "d", "e"]
