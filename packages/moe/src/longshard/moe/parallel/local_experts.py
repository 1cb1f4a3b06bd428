"""The routed experts that one rank holds under expert parallelism."""

from collections.abc import Callable

from torch import Tensor, nn

from ..block import MoE
from ..grouped import GroupedExperts, adapter_weights, needs_own_matmuls
from ..transformers_private import asks_for_grouped_matmuls, gate_of_experts


class LocalExperts:
    """Implements `dispatch.Experts` with transformers' module of routed experts.

    Args:
        moe: The mixture of experts. The other ranks' experts are dropped from it, in place. Its adapters stay whole.
        rank: This rank's number among those that split the experts.
        ranks: How many ranks split the experts.
        forward: The module's own `forward`, which is called if two grouped matmuls cannot replace it.
    """

    def __init__(self, moe: MoE, rank: int, ranks: int, forward: Callable[..., Tensor]) -> None:
        self._moe, self._forward = moe, forward
        is_patched = "forward" in vars(moe.experts)  # by another library
        for name, full in list(moe.experts.named_parameters()):
            local = full.detach().chunk(ranks)[rank].clone()
            setattr(moe.experts, name, nn.Parameter(local, full.requires_grad))
        self.count = len(local)
        moe.set_expert_count(self.count)
        can_group = not is_patched and gate_of_experts(moe.experts) is not None
        self._grouped = GroupedExperts(moe, rank * self.count) if can_group else None

    def parameters(self) -> list[Tensor]:
        """Return the weights of this rank's experts, and of their adapters."""
        adapters = (weight for adapter in self._moe.adapters.values() for weight in adapter_weights(adapter))
        return [*self._moe.experts.parameters(), *adapters]

    def __call__(
        self, tokens: Tensor, experts: Tensor, weights: Tensor, sizes: list[int], *, backward_only: bool
    ) -> Tensor:
        """Run the tokens, which are sorted by expert, through their experts, and weight the results."""
        # The module's own `forward` would sort the tokens again and, with one expert, make the host wait to count them.
        if self._grouped and (needs_own_matmuls(self._moe) or asks_for_grouped_matmuls(self._moe.experts)):
            return self._grouped.run_sorted(tokens, experts, weights, sizes, backward_only=backward_only)
        return self._forward(tokens, experts[:, None].long(), weights[:, None])
