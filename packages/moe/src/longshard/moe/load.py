"""Count the tokens that each expert gets, and move the routing bias that balances them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .block import MoE, RouterResults, unwrapped


class LoadCounter:
    """Counts the routers' choices during a call of the model. Layers that backward recomputes are not counted again.

    Args:
        moes: The model's mixtures of experts, whose routers get a hook.
        experts: The number of routed experts in each.
    """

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
        """Yield a list that receives each MoE layer's counts of this rank's tokens, int64 `[experts]`.

        Args:
            real: int64 `[tokens]`: 1 for a token, and 0 for a filler, which is not counted.
        """
        self._real, self._counts, self._counted = real, [], 0
        try:
            yield self._counts
        finally:
            self._counts = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _count(self, _router: nn.Module, _args: object, results: RouterResults) -> None:
        if self._counts is not None:
            chosen, first = results[2], self._counted
            if first == 0:
                self._counts.append(chosen.new_zeros(self._experts))
            # `bincount` would make the host wait for the device.
            votes = self._real[first : first + len(chosen), None].expand_as(chosen).flatten()
            self._counts[-1].index_add_(0, chosen.flatten(), votes)
            self._counted = (first + len(chosen)) % len(self._real)


@torch.no_grad()
def balance_routers(routers: Sequence[nn.Module], bias_name: str, expert_load: Tensor, rate: float) -> None:
    """Lower the routing bias of the experts that got more tokens than the mean, and raise that of those with fewer.

    Args:
        routers: A router for each MoE layer.
        bias_name: The name of their buffer `[experts]`. A router without it, such as a hash router, is skipped.
        expert_load: `[MoE layers, experts]`: the tokens that each expert got, on all ranks.
        rate: The size of the change.
    """
    directions = (expert_load.sum(1, keepdim=True) - expert_load * expert_load.shape[1]).sign()
    for router, direction in zip(map(unwrapped, routers), directions, strict=True):
        if (bias := getattr(router, bias_name, None)) is not None:
            # In bf16 such a step would be rounded away.
            setattr(router, bias_name, bias.to(torch.promote_types(bias.dtype, torch.float32)) + rate * direction)
