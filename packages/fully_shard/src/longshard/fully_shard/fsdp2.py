"""Patches to FSDP2's behaviour. Every use of its private attributes is in this file."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor

from longshard.collectives import in_backward

from .locations import ParamLocation
from .main_grad import set_main_grad
from .tensors import local_part
from .torch_private import sharded_like
from .unused import record_use
from .user_hooks import HookWatcher

Result = TypeVar("Result")

GROUP_HAS_GRAD_DTYPE = "_orig_dtype" in FSDPParamGroup.__annotations__
"""Whether a unit has one dtype for its sharded gradients. From torch 2.15 on, each parameter has its own."""
_TAKES_INTEGERS = torch.__version__ >= "2.13"
"""Whether FSDP2 can shard a parameter of integers, and leaves it out of the casts of mixed precision."""


@contextmanager
def taking_integers() -> Iterator[None]:
    """Let FSDP2 shard frozen integers. Earlier releases make each shard require a gradient, and then set its flag."""
    constructor = nn.Parameter.__new__
    defaults = constructor.__defaults__
    constructor.__defaults__ = defaults if _TAKES_INTEGERS else (None, False)
    try:
        yield
    finally:
        constructor.__defaults__ = defaults


def patch_unit(modules: list[nn.Module], sums: bool, main_grad: bool, plain: Collection[ParamLocation]) -> None:
    """Patch a unit that FSDP2 has just been applied to.

    Args:
        modules: The unit's modules.
        sums: Whether gradients are summed over the ranks, and not averaged.
        main_grad: Whether gradients accumulate in `main_grad`.
        plain: The parameters that forward must see as plain tensors, although they have a source layout.
    """
    unit = next(module for module in modules if isinstance(module, FSDPModule))
    if sums:
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    if (group := param_group(unit)) is None:
        return
    _reduce_unused_parameters(unit, group)
    _record_uses(group)
    _gather_outside_inference_mode(group)
    _gather_as_plain(group, plain)
    if not _TAKES_INTEGERS:
        _leave_integers_uncast(group)
    if main_grad:
        _accumulate_in_main_grad(group)
    for module in modules:
        if GROUP_HAS_GRAD_DTYPE:
            module.register_forward_pre_hook(partial(_allow_unfreezing, group))
        module.register_forward_pre_hook(partial(_reduce_after_recomputation, group))
        module.register_forward_pre_hook(
            HookWatcher(partial(_in_forward, group), partial(_begin_backward, unit, group))
        )
        module.register_forward_hook(partial(_reshard_without_backward, group))


def param_group(unit: FSDPModule) -> FSDPParamGroup | None:
    """Return the parameters that `unit` gathers and reduces together, if it has any."""
    return unit._get_fsdp_state()._fsdp_param_group


def call_as_one(function: Callable[[Tensor], Result], hidden: Tensor, modules: Collection[nn.Module]) -> Result:
    """Run `function(hidden)` as a single call of each of these modules that is an FSDP unit.

    Each unit is gathered and reduced once, however often the function and its backward call or differentiate it. So
    the ranks may differ in their numbers of calls.
    """
    states = [(unit, unit._get_fsdp_state()) for unit in modules if isinstance(unit, FSDPModule)]
    # A checkpoint around the function recomputes it when backward has gathered the units already.
    states = [(unit, state) for unit, state in states if state._training_state is not TrainingState.PRE_BACKWARD]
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
            for fsdp_param in group.fsdp_params:
                if not fsdp_param.sharded_param.requires_grad and hasattr(fsdp_param, "_unsharded_param"):
                    fsdp_param.unsharded_param.requires_grad_(False)
            reduce(*unused)

        group.post_backward = skip_frozen_then_reduce  # type: ignore[method-assign]
    else:  # before torch 2.13

        def fill_then_reduce(*unused: object) -> None:
            for fsdp_param in group.fsdp_params if group.is_unsharded else ():
                unsharded = fsdp_param.unsharded_param
                if unsharded.requires_grad and unsharded.grad is None:
                    unsharded.grad = torch.zeros_like(unsharded)
            reduce(*unused)

        group.post_backward = fill_then_reduce  # type: ignore[method-assign]


def _record_uses(group: FSDPParamGroup) -> None:
    reduce = group.post_backward

    def record_then_reduce(*unused: object) -> None:
        for fsdp_param in group.fsdp_params:
            has_gradient = hasattr(fsdp_param, "_unsharded_param") and fsdp_param.unsharded_param.grad is not None
            record_use(fsdp_param.sharded_param, has_gradient or fsdp_param.unsharded_accumulated_grad is not None)
        reduce(*unused)

    group.post_backward = record_then_reduce  # type: ignore[method-assign]


def _allow_unfreezing(group: FSDPParamGroup, *_: object) -> None:
    """Set an unfrozen unit's gradient dtype. FSDP2 reads it only once, from the parameters that train then."""
    if group._orig_dtype is None and any(fsdp_param.sharded_param.requires_grad for fsdp_param in group.fsdp_params):
        group._init_mp_dtypes()


def _reduce_after_recomputation(group: FSDPParamGroup, *_: object) -> None:
    """Reduce again if reentrant checkpoints recompute a unit twice in one backward. FSDP2 reduces only once."""
    if group._training_state is TrainingState.POST_BACKWARD and group.is_unsharded:
        group._training_state = TrainingState.PRE_BACKWARD  # so that the end of backward reduces it


def _in_forward(group: FSDPParamGroup) -> bool:
    return group._training_state is TrainingState.FORWARD


def _begin_backward(unit: FSDPModule, group: FSDPParamGroup) -> None:
    """Do what FSDP2 does when backward reaches the unit's outputs, unless the unit is in forward or in backward."""
    if group._training_state in (TrainingState.IDLE, TrainingState.POST_BACKWARD):
        unit._get_fsdp_state()._pre_backward(torch.empty(0))


def _reshard_without_backward(group: FSDPParamGroup, *_: object) -> None:
    """Reshard after a `no_grad` forward. Otherwise `zero_grad` and the next step would miss the real parameters."""
    # A group is still in the forward state here only inside `call_as_one`.
    if not torch.is_grad_enabled() and not in_backward() and group._training_state is not TrainingState.FORWARD:
        group.reshard()


def _accumulate_in_main_grad(group: FSDPParamGroup) -> None:
    """Pass `main_grad` to FSDP2 as `.grad` during each reduction, and keep FSDP2 from downcasting it."""
    reduce = group.post_backward

    def reduce_into_main_grad(*unused: object) -> None:
        params = [
            cast(DTensor, fsdp_param.sharded_param)
            for fsdp_param in group.fsdp_params
            if fsdp_param.sharded_param.requires_grad
        ]
        if params:
            _set_gradient_dtype(group, torch.promote_types(params[0].dtype, torch.float32))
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


def _set_gradient_dtype(group: FSDPParamGroup, dtype: torch.dtype) -> None:
    """Make FSDP2 reduce the unit's gradients in `dtype`, and leave the results in it."""
    group._reduce_dtype = dtype
    if GROUP_HAS_GRAD_DTYPE:
        group._orig_dtype = dtype
    else:
        for fsdp_param in group.fsdp_params:
            fsdp_param.sharded_grad_dtype = dtype  # type: ignore[attr-defined]


def _gather_as_plain(group: FSDPParamGroup, locations: Collection[ParamLocation]) -> None:
    """Gather these parameters as plain tensors. They became DTensors only to describe their layout."""
    for fsdp_param in group.fsdp_params:
        if ParamLocation(fsdp_param._module_info.module, fsdp_param._module_info.param_name) in locations:
            fsdp_param.is_dtensor, fsdp_param._unsharded_dtensor_spec = False, None


def _leave_integers_uncast(group: FSDPParamGroup) -> None:
    for fsdp_param in group.fsdp_params:
        if not fsdp_param.sharded_param.is_floating_point():
            fsdp_param.init_dtype_attrs(MixedPrecisionPolicy())
            fsdp_param.init_dtype_attrs = lambda _policy: None  # type: ignore[method-assign,assignment]


def _gather_outside_inference_mode(group: FSDPParamGroup) -> None:
    """Gather outside inference mode. The first gather makes lasting buffers, which must stay writable."""
    wait = group.wait_for_unshard

    def wait_for_unshard() -> None:
        with torch.inference_mode(False), torch.no_grad():
            wait()

    group.wait_for_unshard = wait_for_unshard  # type: ignore[method-assign]
