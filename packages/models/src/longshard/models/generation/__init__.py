"""Run a trained model in one process, with top-k attention and a cache."""
