"""Run a parallelized model's decoder layers: their policies, their `forward`, and their compiled parts."""
