"""Prepare a model's routed experts: fast matmuls, and expert parallelism."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from longshard.context_parallel.internal import output_hooks
from longshard.fully_shard.internal import is_user_hook
from longshard.models import ModelSpec
from longshard.models.internal import is_checkpointed, prediction_layer_of
from longshard.moe import ExpertParallel, MoE, experts_forward
from longshard.moe.internal import GroupedExperts, needs_own_matmuls

from ..lora.parameter_adapters import replace_parameter_adapters
from ..modules.upcast_matmuls import with_upcast_linears


def replace_experts(model: nn.Module, spec: ModelSpec, device_type: str, mesh: DeviceMesh | None) -> None:
    """Give the routed experts the device's fast matmuls, and split them over `mesh`, if there is one."""
    decoder, prediction = spec.decoder(model), prediction_layer_of(model)
    callers = [decoder] if prediction is None else [decoder, prediction]
    parallels = {caller: ExpertParallel(caller, mesh.get_group()) for caller in callers} if mesh else {}
    for layer in spec.layers(model):
        if (moe := layer.moe) is None:
            continue
        replace_parameter_adapters(moe)
        if needs_own_matmuls(moe):
            forward: Callable[..., Tensor] = GroupedExperts(moe).forward
        else:
            forward = experts_forward(moe.experts, device_type)
            forward = with_upcast_linears(forward) if device_type == "cpu" else forward
        caller = prediction if prediction and layer.module is prediction.layer else decoder
        if (parallel := parallels.get(caller)) is None:
            vars(moe.experts)["forward"] = forward
        else:
            parallel.split(moe, forward, is_hooked=partial(_is_hooked, moe, layer.module))


def _is_hooked(moe: MoE, layer: nn.Module) -> bool:
    # A checkpointed layer's own hooks are outside its checkpoint.
    readers = [moe.experts, moe.block] if is_checkpointed(layer) else [moe.experts, moe.block, layer]
    return any(is_user_hook(hook) for module in readers for hook in output_hooks(module))
