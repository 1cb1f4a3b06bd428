"""Devices, the device mesh, sequence layouts, and context parallelism on top of tensor-parallel DTensors."""

from .assignment import Assignment, chunk_sizes
from .devices import get_device_handle, get_group_local_rank, mesh_device, to_device
from .errors import UserError
from .gathered import GatheredTensor, refuse_double_sum
from .layout import SequenceLayout
from .lifting import TensorParallel, as_dtensor, lift, lower
from .mesh import context_mesh, init_mesh, join_dims, same_ranks, world_mesh
from .torch_private import concatenate_meshes

__all__ = [
    "Assignment",
    "GatheredTensor",
    "SequenceLayout",
    "TensorParallel",
    "UserError",
    "as_dtensor",
    "chunk_sizes",
    "concatenate_meshes",
    "context_mesh",
    "get_device_handle",
    "get_group_local_rank",
    "init_mesh",
    "join_dims",
    "lift",
    "lower",
    "mesh_device",
    "refuse_double_sum",
    "same_ranks",
    "to_device",
    "world_mesh",
]
