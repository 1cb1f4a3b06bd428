"""Prepare a model's routed experts: fast matmuls, and expert parallelism."""

from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.context_parallel.internal import output_hooks
from longshard.fully_shard.internal import is_user_hook
from longshard.models import ModelSpec
from longshard.models.internal import is_checkpointed
from longshard.moe import ExpertParallel, MoE, experts_forward

from ..modules.upcast_matmuls import with_upcast_linears


def replace_experts(model: nn.Module, spec: ModelSpec, device_type: str, mesh: DeviceMesh | None) -> None:
    """Give the routed experts the device's fast matmuls, and split them over `mesh`, if there is one."""
    parallel = None if mesh is None else ExpertParallel(spec.decoder(model), mesh.get_group())
    for layer in spec.layers(model):
        if (moe := layer.moe) is None:
            continue
        forward = experts_forward(moe.experts, device_type)
        if device_type == "cpu":
            forward = with_upcast_linears(forward)
        if parallel is None:
            vars(moe.experts)["forward"] = forward
        else:
            parallel.split(moe, forward, is_hooked=partial(_is_hooked, moe, layer.module))


def _is_hooked(moe: MoE, layer: nn.Module) -> bool:
    # A checkpointed layer's own hooks are outside its checkpoint.
    readers = [moe.experts, moe.block] if is_checkpointed(layer) else [moe.experts, moe.block, layer]
    return any(is_user_hook(hook) for module in readers for hook in output_hooks(module))
