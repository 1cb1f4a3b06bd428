"""Comparisons with one process: the probe of a module's first call, and `check_model`."""
