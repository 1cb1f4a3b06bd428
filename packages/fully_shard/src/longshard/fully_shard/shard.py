"""`fully_shard`, which checks its arguments, applies FSDP2, and adds this package's hooks."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from longshard.dtensor import UserError, as_dtensor, concatenate_meshes, join_dims, mesh_device, world_mesh

from . import fsdp2
from .guards import mark_replaced, refuse_foreign_shards
from .locations import ParamLocation, locations_of, replace
from .main_grad import set_main_grad, use_main_grads
from .mesh_info import DataParallelMeshInfo, DDPMeshInfo, FSDPMeshInfo, mesh_info_of
from .policies import CommFusionPolicy, CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, check_policies, offloads
from .reduction import Reducer
from .replicated import Replica, ReplicatedParams
from .source_layout import SourceShardMetaInfo
from .tensors import local_part
from .unused import skip_unused_in_optimizers

Unit = TypeVar("Unit", bound=nn.Module | list[nn.Module])
_NO_CASTS, _NO_OFFLOAD, _NO_FUSION = MixedPrecisionPolicy(), OffloadPolicy(), CommFusionPolicy()
_TOO_LATE = "longshard_ignores"
"""An attribute of a unit's parameters, old and new: the arguments of a later call that could not affect them."""


def fully_shard(
    module: Unit,
    *,
    mesh: DeviceMesh | DataParallelMeshInfo | None = None,
    reshard_after_forward: bool = True,
    shard_placement_fn: Callable[[nn.Parameter], Shard | None] | None = None,
    mp_policy: MixedPrecisionPolicy = _NO_CASTS,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Collection[nn.Parameter] | None = None,
    replicate_params: Collection[nn.Parameter] | None = None,
    comm_fusion_policy: CommFusionPolicy = _NO_FUSION,
    source_shard_infos: Mapping[nn.Parameter, SourceShardMetaInfo] | None = None,
    gradient_reduction: Literal["mean", "sum"] = "mean",
) -> Unit:
    """Shard a module's parameters over the ranks with FSDP2, in place.

    Apply it from the inside out. Each call makes one *unit*, which is gathered and reduced as a whole, from the
    parameters that no inner unit has taken. Every rank must make the same calls, before the optimizer is made.
    Gradients are complete when `backward()` returns.

    Args:
        module: A module, or a list of modules that form one unit. Modules that share a parameter must be in one unit.
        mesh: A 1-D mesh to shard over, a 2-D (replicate, shard) mesh, or a mesh info that names those dimensions. By
            default all ranks shard.
        reshard_after_forward: Whether to free the gathered parameters between forward and backward, also in the root
            unit. A forward without gradients always frees them.
        shard_placement_fn: A function that returns a parameter's `Shard`. `None` means `Shard(0)`.
        mp_policy: The dtypes of the compute and of the gradient reduction. By default nothing is cast.
        offload_policy: `CPUOffloadPolicy()` keeps the sharded parameters and their gradients on the host.
        ignored_params: Parameters to leave alone. Their gradients are not reduced.
        replicate_params: Parameters that stay whole on every rank, and are never cast or offloaded. Their gradients are
            all-reduced.
        comm_fusion_policy: How the gradients of `replicate_params` are bucketed.
        source_shard_infos: The layouts of plain parameters that tensor or expert parallelism has split already.
        gradient_reduction: `"mean"` or `"sum"` over the ranks. Ranks that split one sequence need `"sum"`.

    Returns:
        `module`.

    Raises:
        UserError: If the module has been sharded already, a parameter belongs to an earlier unit, or an argument is
            invalid or would have no effect.
    """
    if gradient_reduction not in ("mean", "sum"):
        raise UserError(f'gradient_reduction must be "mean" or "sum", not {gradient_reduction!r}.')
    modules: list[nn.Module] = module if isinstance(module, list) else [module]
    if not modules or any(isinstance(each, fsdp.FSDPModule) for each in modules):
        raise UserError("fully_shard takes one or more modules that it has not been applied to yet.")
    info = mesh_info_of(world_mesh() if mesh is None else mesh)
    check_policies(mp_policy, offload_policy or _NO_OFFLOAD, comm_fusion_policy)
    mp_policy = _own_precision(mp_policy)
    ignored, replicated = set(ignored_params or ()), set(replicate_params or ())
    _check(info, mp_policy, offload_policy, ignored, replicated, source_shard_infos or {})
    owned = {param: locations for param, locations in locations_of(modules).items() if param not in ignored}
    if tied := next((locations[0] for param, locations in owned.items() if hasattr(param, _TOO_LATE)), None):
        raise UserError(f"{tied} is shared with an earlier unit. Make its modules one unit, by passing them as a list.")
    sources = {param: _source(param, (source_shard_infos or {}).get(param)) for param in owned}

    replicas, plain = dict[Tensor, Replica](), list[ParamLocation]()
    for param, locations in owned.items():
        source, tensor = sources[param], cast(Tensor, param)
        if source and not isinstance(param, DTensor):
            tensor = replace(locations, source.distribute(param, str(locations[0])))
            plain += [] if source.origin_is_dtensor else locations
        if param in replicated or not isinstance(info, FSDPMeshInfo):
            replicas[replace(locations, _replicate(tensor, info.mesh))] = Replica(locations, source)

    originals = {locations[0].get(): param for param, locations in owned.items()}
    with fsdp2.taking_integers():
        fsdp.fully_shard(
            modules,
            mesh=info.mesh,
            reshard_after_forward=reshard_after_forward,
            shard_placement_fn=shard_placement_fn and (lambda param: shard_placement_fn(originals[param])),
            mp_policy=_torch_precision(mp_policy),
            offload_policy=_torch_offload(offload_policy, info.mesh),
            ignored_params=ignored | cast(set[nn.Parameter], set(replicas)),
        )
    fsdp2.patch_unit(modules, gradient_reduction == "sum", mp_policy.apply_grad_on_fp32_main_grad, plain)
    skip_unused_in_optimizers()

    for original, locations in owned.items():
        current = locations[0].get()
        too_late = {"replicate_params": current not in replicas, "source_shard_infos": sources[original] is None}
        vars(original)[_TOO_LATE] = too_late | {"ignored_params": True}
        vars(current)[_TOO_LATE] = too_late
        if current is not original:
            mark_replaced(original)
        if current in replicas:
            _copy_from_first(current, join_dims(info.mesh).get_group(), info.mesh)
        elif isinstance(info, DDPMeshInfo):
            _copy_from_first(current, info.replicate_process_group, info.mesh)
        if mp_policy.apply_grad_on_fp32_main_grad:
            set_main_grad(current, None)
    for each in modules:
        each.register_load_state_dict_pre_hook(refuse_foreign_shards)
        if own := [replicas[param] for param in locations_of([each]) if param in replicas]:
            group = join_dims(info.mesh).get_group()
            ReplicatedParams(each, own, Reducer(group, gradient_reduction == "mean", mp_policy, comm_fusion_policy))
        if mp_policy.apply_grad_on_fp32_main_grad or any(hasattr(p, "main_grad") for p in each.parameters()):
            use_main_grads(each)
    return module


def _check(
    info: DataParallelMeshInfo,
    precision: MixedPrecisionPolicy,
    offload: OffloadPolicy,
    ignored: set[nn.Parameter],
    replicated: set[nn.Parameter],
    with_source: Collection[nn.Parameter],
) -> None:
    """Refuse what would otherwise have no effect. One set of parameters may be passed to every unit."""
    if ignored & replicated:
        raise UserError("A parameter is in both ignored_params and replicate_params. Choose one.")
    named = {"ignored_params": ignored, "replicate_params": replicated, "source_shard_infos": with_source}
    for name, params in named.items():
        if others := [param for param in params if not isinstance(param, Tensor)]:
            raise UserError(f"{name} must hold the parameters themselves, not a {type(others[0]).__name__}.")
        if any(getattr(param, _TOO_LATE, {}).get(name) for param in params):
            raise UserError(f"{name} holds a parameter that an earlier fully_shard has taken. Pass it to that call.")
    if not isinstance(info, FSDPMeshInfo) and (precision.param_dtype or offloads(offload)):
        raise UserError(
            "This mesh only replicates, and replicas are never cast or offloaded. Give it a shard dimension."
        )


def _source(param: Tensor, given: SourceShardMetaInfo | None) -> SourceShardMetaInfo | None:
    if not isinstance(param, DTensor):
        return given
    own = SourceShardMetaInfo.of(param)
    if given and (given.mesh, given.placements) != (own.mesh, own.placements):
        raise UserError(f"source_shard_infos gives {given.placements} for a DTensor that is {own.placements}.")
    return own


def _replicate(param: Tensor, mesh: DeviceMesh) -> DTensor:
    placements = [Replicate()] * mesh.ndim
    if not isinstance(param, DTensor):
        return as_dtensor(param.detach(), mesh, placements, param.shape)
    joined = concatenate_meshes([mesh, param.device_mesh])
    return as_dtensor(local_part(param).detach(), joined, [*placements, *param.placements], param.shape)


def _copy_from_first(param: Tensor, group: dist.ProcessGroup, mesh: DeviceMesh) -> None:
    """Broadcast the first rank's values. Replicas with different random weights would silently stay different."""
    if not param.is_meta and group.size() > 1 and (local := local_part(param).detach()).numel():
        moved = local.to(mesh_device(mesh))
        dist.broadcast(moved, group=group, group_src=0)
        local.copy_(moved)


def _own_precision(policy: MixedPrecisionPolicy | fsdp.MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    if isinstance(policy, MixedPrecisionPolicy):
        return policy
    if getattr(policy, "param_dtype_override_fn", None):
        raise UserError(
            "mp_policy.param_dtype_override_fn is not supported. Make the modules that need another dtype a unit of "
            "their own, or pass their parameters as replicate_params."
        )
    return MixedPrecisionPolicy(
        policy.param_dtype, policy.reduce_dtype, policy.output_dtype, policy.cast_forward_inputs
    )


def _torch_precision(policy: MixedPrecisionPolicy) -> fsdp.MixedPrecisionPolicy:
    # The default is spelled out, because from torch 2.15 on FSDP2's own is the dtype of the sharded parameters.
    reduce_dtype = torch.float32 if policy.apply_grad_on_fp32_main_grad else policy.reduce_dtype or policy.param_dtype
    return fsdp.MixedPrecisionPolicy(policy.param_dtype, reduce_dtype, policy.output_dtype, policy.cast_forward_inputs)


def _torch_offload(policy: OffloadPolicy, mesh: DeviceMesh) -> fsdp.OffloadPolicy:
    if isinstance(policy, CPUOffloadPolicy | fsdp.CPUOffloadPolicy):
        return fsdp.CPUOffloadPolicy(pin_memory=policy.pin_memory and mesh.device_type != "cpu")
    return fsdp.OffloadPolicy()
