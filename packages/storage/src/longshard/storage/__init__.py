"""Files that appear whole or not at all: models' folders, safetensors and checkpoints."""
