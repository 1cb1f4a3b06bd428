"""Find the device that this process computes on, and copy tensors to it."""

from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .errors import UserError

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
"""The process-group backend of each device type, in order of preference."""


def default_device_type() -> str:
    """Return the first of `"npu"`, `"cuda"` and `"cpu"` that is available."""
    # `torch.npu` exists only where torch_npu is installed.
    return next(name for name in BACKENDS if hasattr(torch, name) and getattr(torch, name).is_available())


def get_device_handle(device_type: str | None = None) -> ModuleType:
    """Get torch's module for a type of device.

    Args:
        device_type: `"npu"`, `"cuda"` or `"cpu"`. By default it is the first of these that is available.

    Returns:
        `torch.npu`, `torch.cuda` or `torch.cpu`.
    """
    handle: ModuleType = torch.get_device_module(device_type or default_device_type())
    return handle


def get_group_local_rank(group: dist.ProcessGroup | None = None) -> int:
    """Get this process's rank within a process group.

    Args:
        group: The group. `None` means all ranks.

    Returns:
        The rank, counted from 0 within the group.

    Raises:
        UserError: If this process is not a member of the group.
    """
    rank = dist.get_rank(group)
    if rank < 0:
        raise UserError(f"Rank {dist.get_rank()} is not a member of this group.")
    return rank


def mesh_device(mesh: DeviceMesh) -> torch.device:
    """Get the device on which this rank keeps its part of a mesh's tensors.

    Args:
        mesh: Any mesh that includes this rank.

    Returns:
        The CPU for a CPU mesh, and otherwise the current accelerator.
    """
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, get_device_handle(mesh.device_type).current_device())


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without making the host wait for an accelerator.

    A copy from pageable host memory may block the host, so the tensor goes through pinned memory.

    Args:
        tensor: The tensor, usually on the host.
        device: The destination.

    Returns:
        The tensor on `device`. It is not copied if it is there already.
    """
    needs_pinning = tensor.is_cpu and device.type not in ("cpu", "meta") and not torch.compiler.is_compiling()
    # A non-blocking copy to the host would return before its values have arrived.
    return (tensor.contiguous().pin_memory() if needs_pinning else tensor).to(device, non_blocking=device.type != "cpu")
