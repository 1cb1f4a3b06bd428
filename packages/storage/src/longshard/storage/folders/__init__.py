"""A model's folder: which files it has, and how it is published atomically."""
