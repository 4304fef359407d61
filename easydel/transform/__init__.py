"""Checkpoints as plain trees of arrays, with no model at hand."""
