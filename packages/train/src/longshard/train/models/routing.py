"""How many tokens each expert gets, and the bias that evens that out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from . import stock


class LoadCounter:
    """Listens to the routers during a call of the model, and so not to a layer that backward computes again."""

    def __init__(self, model: stock.CausalLM) -> None:
        self._experts: int = model.config.n_routed_experts
        self._real = torch.empty(0)
        self._counts: list[Tensor] | None = None
        for moe in stock.moes(model):
            moe.gate.register_forward_hook(self._count)

    @contextmanager
    def counting(self, real: Tensor) -> Iterator[list[Tensor]]:
        """Yields a list that gets each MoE layer's counts. `real` is 1 for a token, and 0 for a filler."""
        self._real, self._counts = real, []
        try:
            yield self._counts
        finally:
            self._counts = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, _router: nn.Module, _args: object, results: tuple[Tensor, Tensor, Tensor]) -> None:
        if self._counts is not None:
            chosen = results[2]
            # Not `bincount`, which makes the host wait for the device.
            votes = self._real[:, None].expand_as(chosen).flatten()
            self._counts.append(chosen.new_zeros(self._experts).index_add_(0, chosen.flatten(), votes))


@torch.no_grad()
def update_routing_bias(model: nn.Module, expert_load: Tensor, rate: float = 1e-3) -> None:
    """DeepSeek-V3's balancing: an expert's bias falls by `rate` if it got over the mean load, and rises if under.

    `expert_load` is the sum of a step's outputs' `expert_load`. Every rank calls this, after the step's last backward.
    """
    causal_lm = cast(stock.CausalLM, model)
    routers, wanted = [moe.gate for moe in stock.moes(causal_lm)], causal_lm.config.n_routed_experts
    if expert_load.shape != (len(routers), wanted):
        raise ValueError(f"expert_load must be [{len(routers)}, {wanted}] here, not {list(expert_load.shape)}.")
    if not 0 <= rate < math.inf:
        raise ValueError(f"rate must be finite and not negative, not {rate}.")
    directions = (expert_load.sum(1, keepdim=True) - expert_load * expert_load.shape[1]).sign()
    for router, direction in zip(routers, directions, strict=True):
        bias = router.e_score_correction_bias
        # In bf16 such a step would be rounded away.
        router.e_score_correction_bias = bias.to(torch.promote_types(bias.dtype, torch.float32)) + rate * direction
