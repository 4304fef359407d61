"""Greedy generation beside transformers on torch, and the time to import: `python benchmarks/generation.py`."""

import subprocess
import sys

import numpy as np
import torch
import transformers
from timing import MODEL, best_in_turns, compilations, describe, seconds

import easydel as ed

PROMPT, NEW = 32, 64


def import_seconds() -> float:
    code = "import time; start = time.perf_counter(); import easydel; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> None:
    transformers.logging.disable_progress_bar()
    ids = np.random.default_rng(0).integers(3, 49152, (1, PROMPT))
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False}
    ours = ed.AutoEasyDeLModelForCausalLM.from_pretrained(MODEL, verbose=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    runs = {
        "easydel": lambda: ours.generate(ids, **options).sequences,
        "torch": lambda: theirs.generate(torch.tensor(ids), attention_mask=torch.ones(ids.shape), **options).numpy(),
    }
    with compilations() as programs:
        first = seconds(runs["easydel"])
    np.testing.assert_array_equal(runs["easydel"](), runs["torch"]())
    warm = best_in_turns(runs)

    print(describe("torch", "transformers"))
    print(f"{MODEL}, float32, {PROMPT} + {NEW} tokens, the same from both")
    print(f"warm: easydel {warm['easydel']:.2f} s, torch {warm['torch']:.2f} s: {warm['torch'] / warm['easydel']:.2f}×")
    print(f"compiling (first call less a warm one): {first - warm['easydel']:.2f} s for {len(programs)} programs")
    print(f"import easydel: {import_seconds():.3f} s")


if __name__ == "__main__":
    main()
