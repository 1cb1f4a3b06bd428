"""Count the tokens that each expert gets, and update the routing bias that balances them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from longshard.dtensor import UserError
from longshard.models import MoE, spec_of

from .state import ATTRIBUTE


class LoadCounter:
    """Counts the routers' choices during a call of the model. Layers that backward recomputes are not counted again."""

    def __init__(self, moes: list[MoE], experts: int) -> None:
        self._experts = experts
        self._real = torch.empty(0)
        self._counts: list[Tensor] | None = None
        self._counted = 0
        """The tokens that the current layer's router has seen. A layer in chunks calls its router once for each."""
        for moe in moes:
            moe.router.register_forward_hook(self._count)

    @contextmanager
    def counting(self, real: Tensor) -> Iterator[list[Tensor]]:
        """Yield a list that receives each MoE layer's counts. `real` is 1 for a token, and 0 for a filler."""
        self._real, self._counts, self._counted = real, [], 0
        try:
            yield self._counts
        finally:
            self._counts = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, _router: nn.Module, _args: object, results: tuple[Tensor, Tensor, Tensor]) -> None:
        if self._counts is not None:
            chosen, first = results[2], self._counted
            self._counts += [] if first else [chosen.new_zeros(self._experts)]
            # `bincount` would make the host wait for the device.
            votes = self._real[first : first + len(chosen), None].expand_as(chosen).flatten()
            self._counts[-1].index_add_(0, chosen.flatten(), votes)
            self._counted = (first + len(chosen)) % len(self._real)


@torch.no_grad()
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
    directions = (expert_load.sum(1, keepdim=True) - expert_load * expert_load.shape[1]).sign()
    for router, direction in zip(routers, directions, strict=True):
        name = cast(str, spec.routing_bias)
        if (bias := getattr(router, name, None)) is None:
            continue  # a hash router's choice is fixed
        # In bf16 such a step would be rounded away.
        setattr(router, name, bias.to(torch.promote_types(bias.dtype, torch.float32)) + rate * direction)
