"""Read, check and change a model's config."""
