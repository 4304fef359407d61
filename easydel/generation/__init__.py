"""Decoding: options, logits processors and the loop."""
