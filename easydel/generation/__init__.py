"""Decoding: options, logits processors, sampling and beam search."""
