"""Storage formats for weights: int8 and NF4."""
