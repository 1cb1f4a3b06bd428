"""`longshard eval`: a model's loss, recall and retrieval on held-out data."""
