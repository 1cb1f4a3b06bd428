"""Estimate a training step's memory, traffic and time from a model's config and a mesh, without starting any rank."""

from .communication import traffic
from .flops import operations
from .host import host_memory
from .job import Job, Weights
from .layouts import balance
from .memory import peak_memory
from .search import USABLE, Capacity, fits, meshes, ranked, tokens_per_second
from .timing import Speeds, micro_batch_time

__all__ = [
    "USABLE",
    "Capacity",
    "Job",
    "Speeds",
    "Weights",
    "balance",
    "fits",
    "host_memory",
    "meshes",
    "micro_batch_time",
    "operations",
    "peak_memory",
    "ranked",
    "tokens_per_second",
    "traffic",
]
