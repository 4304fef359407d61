"""The Auto classes, which choose a family from a config."""
