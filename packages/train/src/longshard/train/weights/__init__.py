"""Load a sharded model from a Hugging Face folder, and export it as one."""
