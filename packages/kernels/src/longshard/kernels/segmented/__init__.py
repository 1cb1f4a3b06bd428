"""Run attention on other libraries' kernels, which take packed sequences in place of key ranges."""
