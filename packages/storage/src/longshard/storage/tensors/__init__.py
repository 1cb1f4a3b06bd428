"""Read and write safetensors files, a few rows at a time."""
