"""Measure what a decoder layer allocates, by running it as training does, but on meta tensors.

The model type's own code runs, so no type needs a formula. Kernels and collectives do not run. Stand-ins take their
place, and mark the moments at which the estimates add their costs.
"""

from .allocations import FIRST_CHUNK, Step
from .specimens import Measurement, Setting, Specimens

__all__ = ["FIRST_CHUNK", "Measurement", "Setting", "Specimens", "Step"]
