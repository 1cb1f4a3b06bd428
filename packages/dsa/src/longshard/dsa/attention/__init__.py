"""Softmax attention across ranks: its steps, the keys that it fetches, its selectors and its kernels."""
