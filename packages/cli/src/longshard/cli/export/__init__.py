"""`longshard export`: from one of a run's checkpoints to a Hugging Face folder."""
