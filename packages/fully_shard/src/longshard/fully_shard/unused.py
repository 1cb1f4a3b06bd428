"""Hide the parameters that no rank has used from the optimizer.

Backward gives them gradients of zeros, for which the optimizer would still apply weight decay and momentum.
"""

from collections import defaultdict
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from longshard.collectives import agree
from longshard.dtensor import mesh_device

from .main_grad import clear_main_grad, get_gradient
from .optimizer_hook import before_optimizer_steps, parameters_of
from .tensors import local_part

_UNUSED = "longshard_unused"
"""An attribute of a parameter: whether this rank has added nothing to its gradient."""
_COMPARED: WeakKeyDictionary[Optimizer, dict[DeviceMesh, int]] = WeakKeyDictionary()
"""For each optimizer and mesh, the number of parameters that the ranks have checked to be equal."""


def record_use(param: Tensor, used: bool) -> None:
    """Record whether this rank has a gradient for the parameter. Call it before each reduction."""
    vars(param)[_UNUSED] = not used and (get_gradient(param) is None or getattr(param, _UNUSED, False))


def skip_unused_in_optimizers() -> None:
    """Start each optimizer's step with a small all-reduce, to find the unused parameters."""
    before_optimizer_steps(_drop_unused_gradients)


def _drop_unused_gradients(optimizer: Optimizer) -> None:
    by_mesh = defaultdict[DeviceMesh, list[Tensor]](list)
    for param in parameters_of(optimizer):
        if isinstance(param, DTensor):
            by_mesh[param.device_mesh].append(param)
    for mesh, params in by_mesh.items():
        if not any(hasattr(param, _UNUSED) for param in params):
            continue
        groups = [group for group in mesh.get_all_groups() if group.size() > 1]
        if (compared := _COMPARED.setdefault(optimizer, {})).get(mesh) != len(params):
            for ranks in groups:
                agree(ranks, {"the optimizer's parameters": len(params)})
            compared[mesh] = len(params)
        unused = _on_all_ranks([_has_only_zero_fill(param) for param in params], groups, mesh_device(mesh))
        for param, drop in zip(params, unused, strict=True):
            vars(param)[_UNUSED] = False
            if drop:
                param.grad = None
                clear_main_grad(param, set_to_none=True)


def _on_all_ranks(flags: list[bool], groups: list[dist.ProcessGroup], device: torch.device) -> list[bool]:
    """Return which flags are set on every rank. A rank that has set none knows that, and its host does not wait."""
    shared = torch.zeros(len(flags), dtype=torch.int32, device=device)
    if any(flags):
        shared.copy_(torch.tensor(flags))
    for group in groups:
        dist.all_reduce(shared, dist.ReduceOp.MIN, group)
    return shared.bool().tolist() if any(flags) else flags


def _has_only_zero_fill(param: Tensor) -> bool:
    # A penalty on the sharded parameter itself adds to its gradient outside the unit.
    gradient = get_gradient(param)
    return getattr(param, _UNUSED, False) and gradient is not None and not local_part(gradient).any()
