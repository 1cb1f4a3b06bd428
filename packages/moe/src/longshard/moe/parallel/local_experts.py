"""The routed experts that one rank holds under expert parallelism."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from longshard.kernels.internal import Groups, grouped_linear

from ..block import MoE
from ..transformers_private import gate_of_grouped_experts


class LocalExperts:
    """Implements `dispatch.Experts` with transformers' module of routed experts.

    Args:
        moe: The mixture of experts. The other ranks' experts are dropped from it, in place.
        rank: This rank's number among those that split the experts.
        ranks: How many ranks split the experts.
        forward: The module's own `forward`, which is called if two grouped matmuls cannot replace it.
    """

    def __init__(self, moe: MoE, rank: int, ranks: int, forward: Callable[..., Tensor]) -> None:
        self._module, self._forward = moe.experts, forward
        self._is_patched = "forward" in vars(moe.experts)  # by another library
        for name, full in list(moe.experts.named_parameters()):
            local = full.detach().chunk(ranks)[rank].clone()
            setattr(moe.experts, name, nn.Parameter(local, full.requires_grad))
        self.count = len(local)
        moe.set_expert_count(self.count)

    def parameters(self) -> list[Tensor]:
        """Return the weights of this rank's experts."""
        return list(self._module.parameters())

    def __call__(
        self, tokens: Tensor, experts: Tensor, weights: Tensor, sizes: list[int], *, backward_only: bool
    ) -> Tensor:
        """Run the tokens, which are sorted by expert, through their experts, and weight the results."""
        if self._is_patched or (gate := gate_of_grouped_experts(self._module)) is None:
            return self._forward(tokens, experts[:, None].long(), weights[:, None])
        # The module's own `forward` would sort the tokens again and, with one expert, make the host wait to count them.
        expert_ids = torch.arange(self.count, dtype=experts.dtype, device=experts.device)
        groups = Groups(torch.searchsorted(experts, expert_ids, right=True, out_int32=True), sizes)
        up, down = cast(Tensor, self._module.gate_up_proj), cast(Tensor, self._module.down_proj)
        activations = gate(grouped_linear(tokens.to(up.dtype), up, groups))
        # The routing weights are applied before the last matmul, so that backward does not need its result.
        output: Tensor = grouped_linear(
            (activations * weights[:, None]).to(down.dtype), down, groups, backward_only=backward_only
        )
        return output
