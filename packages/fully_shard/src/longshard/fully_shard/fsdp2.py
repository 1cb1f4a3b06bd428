"""Repairs to FSDP2's defaults. Every use of its private attributes is in this file."""

from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor

from longshard.collectives import in_backward

from .main_grad import set_main_grad
from .owners import Place
from .tensors import local_part
from .torch_private import sharded_like
from .unused import note_use

Result = TypeVar("Result")


def adjust(modules: list[nn.Module], sums: bool, main_grad: bool, plain: Collection[Place]) -> None:
    """For a unit that FSDP2 has just been applied to."""
    unit = next(module for module in modules if isinstance(module, FSDPModule))
    if sums:
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    if (group := param_group(unit)) is None:
        return
    _reduce_unused_parameters(unit, group)
    _note_uses(group)
    _gather_outside_inference_mode(group)
    _gather_as_plain(group, plain)
    if main_grad:
        _accumulate_in_main_grad(group)
    for module in modules:
        module.register_forward_pre_hook(partial(_allow_unfreezing, group))
        module.register_forward_pre_hook(partial(_reduce_after_recomputation, group))
        module.register_forward_hook(partial(_reshard_without_backward, group))


def param_group(unit: FSDPModule) -> FSDPParamGroup | None:
    """The parameters that `unit` gathers and reduces together, if it has any."""
    return unit._get_fsdp_state()._fsdp_param_group


def call_with_inner_units(
    function: Callable[[Tensor], Result], hidden: Tensor, module: nn.Module, excluded: Collection[nn.Module]
) -> Result:
    """`function(hidden)`, as one call of each unit inside `module`, however often it and its backward call them.

    Each is gathered and reduced once, so ranks may differ in the number of calls.
    """
    inner = [each for each in module.modules() if each is not module and each not in excluded]
    states = [(unit, unit._get_fsdp_state()) for unit in inner if isinstance(unit, FSDPModule)]
    for unit, state in states:
        (hidden,), _ = state._pre_forward(unit, (hidden,), {})
        state._training_state = TrainingState.PRE_BACKWARD  # as in a recomputation, its hooks then do nothing
    try:
        result = function(hidden)
    finally:
        for _, state in states:
            state._training_state = TrainingState.FORWARD
    for unit, state in reversed(states):
        result = state._post_forward(unit, (hidden,), result)
    return result


def _reduce_unused_parameters(unit: FSDPModule, group: FSDPParamGroup) -> None:
    """Count a missing gradient as zero. Otherwise a parameter that one rank skips is summed with another's gradient."""
    reduce = group.post_backward
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)

        def skip_frozen_then_reduce(*unused: object) -> None:
            # FSDP2 learns that a parameter is frozen when it gathers it. A unit that has not run since would get
            # zeros for a gradient, and the optimizer would go on moving it.
            for entry in group.fsdp_params:
                if not entry.sharded_param.requires_grad and hasattr(entry, "_unsharded_param"):
                    entry.unsharded_param.requires_grad_(False)
            reduce(*unused)

        group.post_backward = skip_frozen_then_reduce  # type: ignore[method-assign]
    else:  # torch 2.11

        def fill_then_reduce(*unused: object) -> None:
            for entry in group.fsdp_params if group.is_unsharded else ():
                whole = entry.unsharded_param
                if whole.requires_grad and whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
            reduce(*unused)

        group.post_backward = fill_then_reduce  # type: ignore[method-assign]


def _note_uses(group: FSDPParamGroup) -> None:
    reduce = group.post_backward

    def note_then_reduce(*unused: object) -> None:
        for entry in group.fsdp_params:
            has_gradient = hasattr(entry, "_unsharded_param") and entry.unsharded_param.grad is not None
            note_use(entry.sharded_param, has_gradient or entry.unsharded_accumulated_grad is not None)
        reduce(*unused)

    group.post_backward = note_then_reduce  # type: ignore[method-assign]


def _allow_unfreezing(group: FSDPParamGroup, *_: object) -> None:
    """A pre-hook. FSDP2 reads a unit's gradient dtype once, from what trains then: a frozen unit would have none."""
    if group._orig_dtype is None and any(entry.sharded_param.requires_grad for entry in group.fsdp_params):
        group._init_mp_dtypes()


def _reduce_after_recomputation(group: FSDPParamGroup, *_: object) -> None:
    """A pre-hook. When reentrant checkpoints recompute a unit twice in one backward, FSDP2 reduces only the first."""
    if group._training_state is TrainingState.POST_BACKWARD and group.is_unsharded:
        group._training_state = TrainingState.PRE_BACKWARD  # so that the end of backward takes it up


def _reshard_without_backward(group: FSDPParamGroup, *_: object) -> None:
    """A hook. Left whole, a unit would hide its parameters from `zero_grad`, and miss the optimizer's next step."""
    # It is still in its forward only inside `call_with_inner_units`.
    if not torch.is_grad_enabled() and not in_backward() and group._training_state is not TrainingState.FORWARD:
        group.reshard()


def _accumulate_in_main_grad(group: FSDPParamGroup) -> None:
    """For the length of each reduction, lend `main_grad` to FSDP2 as `.grad`, and keep it from casting down."""
    reduce = group.post_backward

    def reduce_into_main_grad(*unused: object) -> None:
        params = [
            cast(DTensor, entry.sharded_param) for entry in group.fsdp_params if entry.sharded_param.requires_grad
        ]
        if params:
            group._orig_dtype = group._reduce_dtype = torch.promote_types(params[0].dtype, torch.float32)
        for param in params:
            param.grad_dtype = None
            param.grad = getattr(param, "main_grad", None)
        try:
            reduce(*unused)
        finally:
            for param in params:
                # FSDP2 has labelled it with the parameter's dtype.
                set_main_grad(param, None if param.grad is None else sharded_like(param, local_part(param.grad)))
                param.grad = None

    group.post_backward = reduce_into_main_grad  # type: ignore[method-assign]


def _gather_as_plain(group: FSDPParamGroup, places: Collection[Place]) -> None:
    """These parameters became DTensors only to describe their layout. Their modules compute with plain tensors."""
    for entry in group.fsdp_params:
        if Place(entry._module_info.module, entry._module_info.param_name) in places:
            entry.is_dtensor, entry._unsharded_dtensor_spec = False, None


def _gather_outside_inference_mode(group: FSDPParamGroup) -> None:
    """The first gather makes buffers for good. Made in inference mode, they could never be written to again."""
    wait = group.wait_for_unshard

    def wait_for_unshard() -> None:
        with torch.inference_mode(False), torch.no_grad():
            wait()

    group.wait_for_unshard = wait_for_unshard  # type: ignore[method-assign]
