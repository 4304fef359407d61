"""The layers that every family is made of.

Shapes use one alphabet: B batch, T query length, S key length, D width, H heads, G key-value heads,
K head size, F MLP width, V vocabulary. A layer computes in the dtype of its input.
"""
