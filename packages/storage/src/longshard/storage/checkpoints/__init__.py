"""The files of the checkpoints that a run resumes from."""
