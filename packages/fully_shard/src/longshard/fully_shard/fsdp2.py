"""Repairs to FSDP2's defaults. Every use of its private attributes is in this file."""

from collections.abc import Collection

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from .main_grad import set_main_grad
from .owners import Place


def param_group(unit: FSDPModule) -> FSDPParamGroup | None:
    """The parameters that `unit` gathers and reduces together, if it has any."""
    return unit._get_fsdp_state()._fsdp_param_group


def reduce_unused_parameters(unit: FSDPModule) -> None:
    """Count a missing gradient as zero. Otherwise a parameter that one rank skips is summed with another's gradient."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif group := param_group(unit):  # torch 2.11
        reduce = group.post_backward

        def fill_then_reduce(*unused: object) -> None:
            for entry in group.fsdp_params if group.is_unsharded else ():
                whole = entry.unsharded_param
                if whole.requires_grad and whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
            reduce(*unused)

        group.post_backward = fill_then_reduce  # type: ignore[method-assign]


def allow_unfreezing(unit: FSDPModule, modules: list[nn.Module]) -> None:
    """FSDP2 reads a unit's gradient dtype once, from what trains then: a unit that starts frozen would have none."""
    if (group := param_group(unit)) is None:
        return

    def refresh(_module: nn.Module, _args: object) -> None:
        if group._orig_dtype is None and any(entry.sharded_param.requires_grad for entry in group.fsdp_params):
            group._init_mp_dtypes()

    for module in modules:
        module.register_forward_pre_hook(refresh)


def accumulate_in_main_grad(unit: FSDPModule) -> None:
    """For the length of each reduction, lend `main_grad` to FSDP2 as `.grad`, and keep it from casting down."""
    if (group := param_group(unit)) is None:
        return
    reduce = group.post_backward

    def reduce_into_main_grad(*unused: object) -> None:
        params = [entry.sharded_param for entry in group.fsdp_params if entry.sharded_param.requires_grad]
        if params:
            group._orig_dtype = group._reduce_dtype = torch.promote_types(params[0].dtype, torch.float32)
        for param in params:
            param.grad_dtype = None
            param.grad = getattr(param, "main_grad", None)
        try:
            reduce(*unused)
        finally:
            for param in params:
                set_main_grad(param, param.grad)
                param.grad = None

    group.post_backward = reduce_into_main_grad  # type: ignore[method-assign]


def gather_as_plain(unit: FSDPModule, places: Collection[Place]) -> None:
    """These parameters became DTensors only to describe their layout. Their modules compute with plain tensors."""
    for entry in group.fsdp_params if (group := param_group(unit)) else ():
        if Place(entry._module_info.module, entry._module_info.param_name) in places:
            entry.is_dtensor, entry._unsharded_dtensor_spec = False, None
