"""The routed experts that one rank holds under expert parallelism."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from longshard.kernels.grouped_matmul import Groups, grouped_linear

from .spec import MoE
from .transformers_private import gate_of_grouped_experts


class OwnExperts:
    """Implements `longshard.collectives.expert_dispatch.Experts` with transformers' module."""

    def __init__(self, moe: MoE, rank: int, ranks: int, forward: Callable[..., Tensor]) -> None:
        """Drop the other ranks' experts. `forward` runs the module, if grouped matmuls cannot stand in for it."""
        self._module, self._forward = moe.experts, forward
        self._is_patched = "forward" in vars(moe.experts)  # by another library
        for name, whole in list(moe.experts.named_parameters()):
            own = whole.detach().chunk(ranks)[rank].clone()
            setattr(moe.experts, name, nn.Parameter(own, whole.requires_grad))
        self.count = len(own)
        moe.set_expert_count(self.count)

    def parameters(self) -> list[Tensor]:
        return list(self._module.parameters())

    def __call__(self, tokens: Tensor, experts: Tensor, weights: Tensor, sizes: list[int], *, unread: bool) -> Tensor:
        if self._is_patched or (gate := gate_of_grouped_experts(self._module)) is None:
            return self._forward(tokens, experts[:, None].long(), weights[:, None])
        # The module would sort the tokens again, and count them in a way that waits if it has one expert.
        numbers = torch.arange(self.count, dtype=experts.dtype, device=experts.device)
        groups = Groups(torch.searchsorted(experts, numbers, right=True, out_int32=True), sizes)
        up, down = cast(Tensor, self._module.gate_up_proj), cast(Tensor, self._module.down_proj)
        inner = gate(grouped_linear(tokens.to(up.dtype), up, groups))
        # Weighted before the last matmul, whose result backward then does not need.
        output: Tensor = grouped_linear((inner * weights[:, None]).to(down.dtype), down, groups, unread=unread)
        return output
