"""`fully_shard`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Literal, TypeVar, cast

from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from . import fsdp2
from .policies import MixedPrecisionPolicy

Unit = TypeVar("Unit", bound=nn.Module | list[nn.Module])
_OWN_DTYPES = MixedPrecisionPolicy()


def fully_shard(
    module: Unit,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool = True,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = _OWN_DTYPES,
    ignored_params: set[nn.Parameter] | None = None,
    gradient_reduction: Literal["mean", "sum"] = "mean",
) -> Unit:
    """Shard the parameters of a module, or of a list of modules as one unit, in place. Apply it from the inside out.

    A 1-D mesh shards; a 2-D mesh is (replicate, shard). Ranks that split one sequence need `gradient_reduction="sum"`.
    """
    if gradient_reduction not in ("mean", "sum"):
        raise ValueError(f'gradient_reduction must be "mean" or "sum", not {gradient_reduction!r}.')
    modules: list[nn.Module] = module if isinstance(module, list) else [module]
    # The root too is resharded by default: left whole after a `no_grad` forward, it hides from `zero_grad`.
    fsdp.fully_shard(
        modules,
        mesh=mesh,
        reshard_after_forward=reshard_after_forward,
        shard_placement_fn=shard_placement_fn,
        mp_policy=fsdp.MixedPrecisionPolicy(**asdict(mp_policy)),
        ignored_params=ignored_params,
    )
    unit = cast(fsdp.FSDPModule, next(m for m in modules if isinstance(m, fsdp.FSDPModule)))
    if gradient_reduction == "sum":
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    fsdp2.reduce_unused_parameters(unit)
    fsdp2.allow_unfreezing(unit, modules)
    return module
