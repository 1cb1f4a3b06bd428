"""Every private name of torch that this layer uses. A test fails when one of them moves."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.distributed import Store  # type: ignore[attr-defined]


def in_backward() -> bool:
    """Tell whether this code runs inside a backward pass, as the recomputation of a checkpoint does.

    Returns:
        `True` during backward.
    """
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass under way has ended."""
    Variable._execution_engine.queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """Return the counter that each in-place write increments. Inference tensors have none, and give 0."""
    return 0 if tensor.is_inference() else tensor._version


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the timeout of the group's collectives."""
    return group._get_backend(group._device_types[0]).options._timeout


def lazy_gloo_group(store: Store, rank: int, ranks: int, timeout: timedelta) -> dist.ProcessGroupGloo:
    """Make a gloo group in which two ranks connect only when they first send to each other."""
    gloo, interface = dist.ProcessGroupGloo, os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options = gloo._Options()  # type: ignore[attr-defined]
    options._timeout = timeout
    options._devices = [
        gloo.create_device(interface=interface, lazy_init=True)
        if interface
        else gloo.create_default_device(lazy_init=True)
    ]
    return gloo(store, rank, ranks, options)
