"""Repairs to FSDP2's defaults. Every use of its private attributes is in this file."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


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
