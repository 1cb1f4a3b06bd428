"""The device that this process computes on."""

from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .errors import UserError

BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
"""The process-group backend of each device type, in order of preference."""


def default_device_type() -> str:
    """The first of NPU, CUDA and CPU that is available."""
    # `torch.npu` exists only where torch_npu is installed.
    return next(name for name in BACKENDS if hasattr(torch, name) and getattr(torch, name).is_available())


def get_device_handle(device_type: str | None = None) -> ModuleType:
    """`torch.npu`, `torch.cuda` or `torch.cpu`: by default, the one that `init_mesh` would pick."""
    handle: ModuleType = torch.get_device_module(device_type or default_device_type())
    return handle


def get_group_local_rank(group: dist.ProcessGroup | None = None) -> int:
    """This process's rank within `group`, by default among all ranks."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise UserError(f"Rank {dist.get_rank()} is not a member of this group.")
    return rank


def mesh_device(mesh: DeviceMesh) -> torch.device:
    """The device on which this rank keeps its part of `mesh`'s tensors."""
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(mesh.device_type, get_device_handle(mesh.device_type).current_device())


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to a device without making the host wait, as a copy from pageable memory may."""
    pins = tensor.is_cpu and device.type not in ("cpu", "meta") and not torch.compiler.is_compiling()
    # A non-blocking copy to the host would return before its values have arrived.
    return (tensor.contiguous().pin_memory() if pins else tensor).to(device, non_blocking=device.type != "cpu")
