"""Replacements for the `forward` of the head, the embedding, norms and linear layers."""
