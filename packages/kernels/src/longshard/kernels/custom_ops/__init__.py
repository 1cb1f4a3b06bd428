"""Turn a backend's plain functions into `torch.library` custom operators, with shapes and gradients."""
