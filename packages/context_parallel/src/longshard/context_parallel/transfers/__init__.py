"""The collectives on a call's tensors, and the ways to start them early and to reuse them."""
