"""Add LoRA's adapters, and whatever else trains beside them, to a model."""
