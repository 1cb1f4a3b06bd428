"""How many tokens each expert gets, and the bias that evens that out."""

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
    """Counts the routers' choices during a call of the model, and so not in a layer that backward recomputes."""

    def __init__(self, moes: list[MoE], experts: int) -> None:
        self._experts = experts
        self._real = torch.empty(0)
        self._counts: list[Tensor] | None = None
        self._counted = 0
        """The tokens that the present layer's router has seen. A layer that works in chunks calls it for each."""
        for moe in moes:
            moe.router.register_forward_hook(self._count)

    @contextmanager
    def counting(self, real: Tensor) -> Iterator[list[Tensor]]:
        """Yields a list that gets each MoE layer's counts. `real` is 1 for a token, and 0 for a filler."""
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
            # Not `bincount`, which makes the host wait for the device.
            votes = self._real[first : first + len(chosen), None].expand_as(chosen).flatten()
            self._counts[-1].index_add_(0, chosen.flatten(), votes)
            self._counted = (first + len(chosen)) % len(self._real)


@torch.no_grad()
def update_routing_bias(model: nn.Module, expert_load: Tensor, rate: float = 1e-3) -> None:
    """DeepSeek-V3's balancing: an expert's bias falls by `rate` if it got over the mean load, and rises if under.

    Every rank calls this, after the step's last backward.

    Args:
        model: A parallelized model.
        expert_load: `[MoE layers, experts]`, the sum of the `expert_load` of a step's outputs.
        rate: How far a bias moves.

    Raises:
        UserError: If the model's routers have no bias, or an argument is out of range.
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
