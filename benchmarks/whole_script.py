"""A user's whole script in a new process: imports, loading the model and its tokenizer, and a first answer."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from timing import MODEL, NEW, Race, best_in_turns

QUESTION = "Write a few lines on how a large language model is split over the chips of an accelerator, and why."
GENERATE = f"max_new_tokens={NEW}, min_new_tokens={NEW}, do_sample=False"
OURS = f"""
import easydel as ed
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
model = ed.AutoEasyDeLModelForCausalLM.from_pretrained({MODEL!r})
print(tokenizer.decode(model.generate(**tokenizer({QUESTION!r}, return_tensors="np"), {GENERATE}).sequences[0]))
"""
THEIRS = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
model = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
print(tokenizer.decode(model.generate(**tokenizer({QUESTION!r}, return_tensors="pt"), {GENERATE})[0]))
"""
# Our install has no torch. Where it is there anyway, transformers imports it along with any tokenizer.
NO_TORCH = "import sys; sys.modules['torch'] = None\n"


def script(rounds: int) -> Iterator[Race]:
    answers = set()

    def run(code: str) -> None:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        answers.add(done.stdout)

    with tempfile.TemporaryDirectory() as folder:
        cached = f"import easydel; easydel.enable_compilation_cache({folder!r})\n"
        scripts = {
            "A whole script, empty compile cache": NO_TORCH + OURS,
            "The same, warm cache": NO_TORCH + cached + OURS,
            "The same, empty cache, torch installed too": OURS,
        }
        run(NO_TORCH + cached + OURS)
        *times, peer = best_in_turns([functools.partial(run, code) for code in (*scripts.values(), THEIRS)], rounds)
    assert len(answers) == 1, answers
    yield from (Race(work, ours, peer) for work, ours in zip(scripts, times, strict=True))
