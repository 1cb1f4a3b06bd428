"""Every private name of torch that this layer uses. A test fails when one of them moves."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import DisableTorchFunctionSubclass
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "TO_LOCAL_NODE",
    "DisableTorchFunctionSubclass",
    "concatenate_meshes",
    "flatten_mesh",
    "set_default_timeout",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unflatten_mesh",
]

TO_LOCAL_NODE = "_ToTorchTensorBackward"
"""The name of the autograd node that `DTensor.to_local` makes."""


def concatenate_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """Join slices of one mesh into a mesh that has all their dimensions.

    Args:
        meshes: Meshes that were sliced from the same parent, such as `[mesh["cp"], mesh["tp"]]`.

    Returns:
        A mesh with their dimensions, in the given order.
    """
    return DeviceMesh._concatenate(list(meshes))


def flatten_mesh(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """Return the 1-D mesh of the same ranks. torch caches it under `name`, so only the first call makes a group."""
    return mesh._flatten(name)


def unflatten_mesh(mesh: DeviceMesh, sizes: dict[str, int], backend_override: dict[Any, Any]) -> DeviceMesh:
    """Split a 1-D mesh into dimensions of these names and sizes. The override is that of `init_device_mesh`."""
    return mesh._unflatten(0, tuple(sizes.values()), tuple(sizes), backend_override)


def set_default_timeout(timeout: timedelta) -> None:
    """Set the timeout of all process groups that are made from now on.

    A new group takes torch's default, not the timeout of the first group, and meshes make their groups lazily.
    """
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
