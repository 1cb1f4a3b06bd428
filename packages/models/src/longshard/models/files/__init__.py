"""Find a model's files, and match their tensors with its parameters."""
