"""Devices, the mesh, and which rank holds which tokens."""

from .assignment import Assignment
from .devices import get_device_handle, get_group_local_rank, mesh_device
from .layout import SequenceLayout
from .mesh import init_mesh, join_dims

__all__ = [
    "Assignment",
    "SequenceLayout",
    "get_device_handle",
    "get_group_local_rank",
    "init_mesh",
    "join_dims",
    "mesh_device",
]
