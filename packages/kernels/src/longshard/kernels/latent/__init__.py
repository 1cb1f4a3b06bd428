"""Latent attention on a backend's plain kernels, cut into pieces so that neither of its wide forms ever exists whole.

absorbed    the key expansion is folded into the queries, a piece of the queries at a time
expanded    every head gets its own keys and values, a block of the keys at a time
"""
