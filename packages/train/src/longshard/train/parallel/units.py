"""Group the parameters into FSDP units, which are gathered together, and choose each unit's compute dtype."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel

from longshard.fully_shard import MixedPrecisionPolicy, OffloadPolicy, SourceShardMetaInfo, fully_shard, offloads
from longshard.models import ModelSpec
from longshard.models.internal import has_added_indexers

from ..lora.adding import adapter_of
from ..meshes import ParameterMeshes
from ..modules.ngram_table import shard_table
from ..options import default_precision
from ..stages import Stage


def optimizer_has_masters(policy: MixedPrecisionPolicy | None) -> bool:
    """Whether the policy needs a `MainGradOptimizer`, which holds fp32 master weights of its own."""
    return getattr(policy, "apply_grad_on_fp32_main_grad", False)  # torch's own policy lacks the field


def expert_shard_dim(shape: torch.Size, ranks: int) -> int:
    """Shard whole experts if they divide evenly, or else each one's rows. FSDP would pad 4 experts on 64 ranks."""
    return 1 if shape[0] % ranks and not shape[1] % ranks else 0


def shard_parameters(
    model: PreTrainedModel,
    spec: ModelSpec,
    meshes: ParameterMeshes,
    policy: MixedPrecisionPolicy | None,
    offload: OffloadPolicy,
) -> None:
    """Apply `fully_shard` to each layer, to the embedding and the head unless they are tied, and to the model.

    Split experts get a unit of their own. So does a module that computes or is stored in another dtype than the unit
    around it. Half-precision weights that may train get fp32 shards, and still compute in the dtype that they came in.
    """
    embedding, head, adapted = spec.embedding(model), spec.head(model), adapter_of(model) is not None
    dtype, fp32_parts = embedding.weight.dtype, spec.fp32_parts(model)
    policy = policy or default_precision(meshes.dense.device_type, dtype)
    if adapted and (has_added_indexers(model.config) or any(map(_needs_master, model.parameters()))):
        # These are fp32 master weights among half-precision frozen ones, and must compute in that lower precision.
        policy = _computing_in(dtype, policy) if dtype.itemsize < 4 else policy
        _upcast(model.parameters())  # now, so that the adapters share their dtype and get no unit of their own
    tables = [layer.ngrams.table for layer in spec.layers(model) if layer.ngrams is not None]
    for table in tables:
        shard_table(table, meshes.tables, on_host=offloads(offload))
        if table.weight.requires_grad and table.weight.itemsize < 4:
            table.weight = nn.Parameter(table.weight.detach().float())
    # Hidden states leave the embedding in the compute dtype, and rotary angles follow them.
    inner = replace(policy, output_dtype=None, cast_forward_inputs=False)
    uncast = replace(inner, param_dtype=None, reduce_dtype=None)

    def shard(
        module: nn.Module,
        policy: MixedPrecisionPolicy,
        source: SourceShardMetaInfo | None = None,
        ignored: Collection[nn.Parameter] = (),
    ) -> None:
        mesh = meshes.experts if source else meshes.dense
        # Both are done unit by unit, so that only one unit is ever whole in fp32.
        routed = {parameter for moe in spec.moes(model) for parameter in moe.experts.parameters()}
        if not optimizer_has_masters(policy):
            came_in = _upcast(set(module.parameters()).difference(ignored))
            if came_in is not None and policy is not uncast:
                policy = _computing_in(came_in, policy)
        fully_shard(
            module,
            mesh=mesh,
            shard_placement_fn=lambda p: Shard(expert_shard_dim(p.shape, mesh.shape[-1]) if p in routed else 0),
            mp_policy=policy,
            offload_policy=offload,
            ignored_params={*ignored, *(weight for table in tables for weight in table.parameters())},
            source_shard_infos=dict.fromkeys(module.parameters(), source) if source else None,
            gradient_reduction="sum",
        )

    def dtypes(parameters: Iterable[nn.Parameter]) -> list[torch.dtype]:
        """List the dtypes that count for FSDP2, which allows one among a unit's trainable parameters."""
        unpacked = (p for p in parameters if p.is_floating_point() and not isinstance(p, DTensor))
        return [p.dtype for p in unpacked if p.requires_grad or not adapted]

    def majority_dtype(unit: nn.Module) -> set[torch.dtype]:
        sizes = Counter[torch.dtype]()
        for parameter in unit.parameters():
            sizes.update(dict.fromkeys(dtypes([parameter]), parameter.numel()))
        return {dtype for dtype, _ in sizes.most_common(1)}

    if meshes.ep is not None:
        for moe in spec.moes(model):
            shard(moe.experts, inner, SourceShardMetaInfo(meshes.ep, [Shard(0)]))
    tied = head.weight is embedding.weight
    attentions = {layer.module: layer.attention for layer in spec.layers(model)}
    for unit in [*attentions, *([] if tied else [embedding, head]), model]:
        majority = majority_dtype(unit)
        # Parameters such as sinks belong to no small module that is called, so the attention module becomes their unit.
        attention = attentions.get(unit)
        fp32_parameters = {
            parameter
            for name, parameter in (attention.named_parameters() if attention else ())
            if name.endswith(spec.fp32_parameters) and (policy.param_dtype or set(dtypes([parameter])) - majority)
        }
        for module in reversed(list(unit.modules())[1:]):
            unsharded = any(not isinstance(p, DTensor) for p in module.parameters())
            if unsharded and module in fp32_parts and policy.param_dtype is not None:
                shard(module, uncast)
            elif set(dtypes(set(module.parameters(recurse=False)) - fp32_parameters)) - majority:
                shard(module, inner)
        own = replace(inner, output_dtype=policy.output_dtype) if unit is model else inner
        shard(unit, uncast if unit in fp32_parts else own, ignored=fp32_parameters)
        if attention and fp32_parameters:  # after the layer, which would otherwise leave the projections out
            shard(attention, uncast, ignored=set(attention.parameters()) - fp32_parameters)


def _needs_master(parameter: nn.Parameter) -> bool:
    """Whether a parameter that is not sharded yet would train in half precision, which rounds most updates away."""
    return parameter.requires_grad and parameter.itemsize < 4 and not isinstance(parameter, DTensor)


def _upcast(parameters: Iterable[nn.Parameter]) -> torch.dtype | None:
    """Upcast those of a unit's parameters that need it. Return the dtype that they had, or `None` if none does."""
    came_in = None
    for parameter in filter(_needs_master, parameters):
        came_in = parameter.dtype
        parameter.data = parameter.data.float()  # the object stays, and so do its ties
    return came_in


def _computing_in(dtype: torch.dtype, policy: MixedPrecisionPolicy) -> MixedPrecisionPolicy:
    """Make a policy compute in `dtype` from fp32 shards, unless it names a dtype of its own."""
    if policy.param_dtype is not None:
        return policy
    return replace(policy, param_dtype=dtype, reduce_dtype=policy.reduce_dtype or torch.float32)


def set_backward_prefetch(model: nn.Module, spec: ModelSpec, stage: Stage) -> None:
    """Make each layer's backward prefetch its own experts, and then the layer before it.

    By default FSDP gathers whichever unit ran before in forward. If that gets no backward in this stage, it is held
    until backward ends, and the next unit is not gathered ahead at all.
    """

    def units(module: nn.Module) -> list[FSDPModule]:
        trained = [
            each
            for name, each in module.named_modules()
            if each is module or any(stage.trains(inner) for inner, _ in each.named_parameters(name))
        ]
        return [each for each in trained if isinstance(each, FSDPModule)]

    # A module with nothing to prefetch names itself, which gathers nothing. An empty list would mean the default.
    ahead = units(spec.embedding(model)) if stage.trains_model else []
    for layer in spec.layers(model):
        unit, *inner = units(layer.module)
        experts = [each for each in inner if layer.moe and cast(nn.Module, each) is layer.moe.experts]
        for module in layer.module.modules():
            if isinstance(module, FSDPModule):
                module.set_modules_to_backward_prefetch(
                    [*experts, *ahead] if module is layer.module and experts + ahead else [module]
                )
        ahead = [unit, *(each for each in inner if each not in experts)]
    # Backward begins at the head, unless only the indexers train.
    head = units(spec.head(model)) if stage.trains_model else []
    cast(FSDPModule, model).set_modules_to_backward_prefetch(head or ahead)
    for each in head:
        each.set_modules_to_backward_prefetch(ahead)
