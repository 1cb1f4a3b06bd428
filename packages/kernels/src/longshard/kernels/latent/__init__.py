"""Latent attention on a backend's plain kernels, in pieces, so that neither of its large forms is ever held whole.

- In the absorbed form, the key expansion is folded into the queries, one piece of the queries at a time.
- In the expanded form, every head gets its own keys and values, one block of the keys at a time.

`whole.py` serves the backends that have no such kernels.
"""
