"""Weights in and out: Hugging Face folders, and the checkpoints that a run resumes from."""
