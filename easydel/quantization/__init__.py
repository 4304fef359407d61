"""Choosing which weights to quantize, and how to round them."""
