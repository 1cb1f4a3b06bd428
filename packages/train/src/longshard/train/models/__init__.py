"""Stock transformers models, made context-parallel."""
