"""Update the routing bias, which balances the experts' load."""

import math
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.models import spec_of
from longshard.moe import balance_routers

from ..state import ATTRIBUTE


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
