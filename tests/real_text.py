"""Real prose for real models, and KL computed without the code under test."""

from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from tiny import SMOLLM


def prose(*shapes):
    """For each shape, SmolLM2's tokens from another part of Python's documentation. No paragraph comes twice."""
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = np.array(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"])
    parts = np.array_split(ids, len(shapes))
    return [
        np.stack([row[:length] for row in np.array_split(part, rows)])
        for part, (rows, length) in zip(parts, shapes, strict=True)
    ]


def kl(reference, logits, mask=None):
    """The mean over real tokens, in nats."""
    p, q = (torch.tensor(np.asarray(each, np.float32)).log_softmax(-1) for each in (reference, logits))
    each = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).numpy()
    return float(each.mean() if mask is None else each[mask != 0].mean())
