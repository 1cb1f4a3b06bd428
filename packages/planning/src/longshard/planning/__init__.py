"""Estimates of a training step's memory, traffic and time, from a model's config and a mesh. No rank is started."""

from .job import Job, Weights
from .memory import peak_memory
from .search import USABLE, fits, meshes, ranked
from .traffic import balance, traffic

__all__ = ["USABLE", "Job", "Weights", "balance", "fits", "meshes", "peak_memory", "ranked", "traffic"]
