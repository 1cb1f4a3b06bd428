"""The two ways to balance the experts' load: the routers' loss, and their bias."""

import math
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.models import spec_of
from longshard.models.internal import ROUTER_LOSS_SWITCH, configured_router_loss_weight, has_router_loss
from longshard.moe import RouterLoss, balance_routers

from ..state import ATTRIBUTE, ParallelState


def check_router_loss(config: PreTrainedConfig, setting: str) -> None:
    """Raise `UserError`, which names the `setting` that asks for it, unless the model has a load-balancing loss."""
    if not has_router_loss(config):
        raise UserError(f"{setting} needs routers to balance, and this {config.model_type} model has none.")


def router_loss_weight(model: nn.Module, state: ParallelState, output_router_logits: bool | None) -> float | None:
    """Return the weight of the routers' loss in a call with this argument, or `None` if the call has no such loss."""
    config, given = cast(PreTrainedConfig, model.config), state.router_loss_weight
    if output_router_logits is None:
        output_router_logits = getattr(config, ROUTER_LOSS_SWITCH, False) if given is None else given > 0
    if not (output_router_logits and has_router_loss(config)):
        return None
    return configured_router_loss_weight(config) if given is None else given


def router_loss_of(model: nn.Module, state: ParallelState) -> RouterLoss:
    """Balance the routers whose logits transformers would record. That leaves out hash routers."""
    recorded = state.spec.decoder(model).can_record_outputs["router_logits"].target_class  # type: ignore[index,union-attr]
    routers = [module for module in model.modules() if isinstance(module, recorded)]
    return RouterLoss(routers, state.sizes.experts, state.group, per_layer=state.router_loss_per_layer)


def update_routing_bias(model: nn.Module, expert_load: Tensor, rate: float = 1e-3) -> None:
    """Balance the experts' load without an auxiliary loss, as DeepSeek-V3 does.

    An expert's routing bias falls by `rate` if it got more tokens than the mean, and rises by `rate` if it got fewer.
    Hash routers have no bias, and are skipped. Every rank must make this call, after the step's last backward.

    Args:
        model: A parallelized model.
        expert_load: The sum of `expert_load` over the outputs of the step's micro-batches, `[MoE layers, experts]`.
        rate: The size of one update.

    Raises:
        UserError: If this type's routers have no bias, `expert_load` has another shape, or `rate` is negative or not
            finite.
    """
    config = cast(PreTrainedConfig, model.config)
    spec = spec_of(config)
    routers, wanted = [moe.router for moe in spec.moes(model)], spec.sizes(config).experts
    if routers and spec.routing_bias is None:
        raise UserError(f"The routers of a {spec.model_type} model have no bias to update.")
    if expert_load.shape != (len(routers), wanted):
        raise UserError(f"expert_load must be [{len(routers)}, {wanted}] here, not {list(expert_load.shape)}.")
    if not 0 <= rate < math.inf:
        raise UserError(f"rate must be finite and not negative, not {rate}.")
    if routers and rate and (state := getattr(model, ATTRIBUTE, None)):
        state.routing_bias_moved = True
    if spec.routing_bias is not None:
        balance_routers(routers, spec.routing_bias, expert_load, rate)
