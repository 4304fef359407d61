"""The ways to compute attention. Each path takes `Operands` and a `Scoring`, and gives [B, H, T, K]."""
