"""Save and read the checkpoints that a run resumes from."""
