"""Routed experts as two grouped matmuls, whose weights may be packed, and may have LoRA adapters."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from longshard.kernels.internal import Groups, grouped_linear, packings_of

from .block import MoE
from .permutation import RowPermutation, repeated, summed
from .transformers_private import gate_of_experts


def needs_own_matmuls(moe: MoE) -> bool:
    """Whether transformers' code cannot run the experts, because their weights are packed or have adapters."""
    return bool(moe.adapters or packings_of(moe.experts))


def adapter_factors(down: Tensor, up: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """View peft's A `[experts * r, in]` as `[experts, r, in]`, and B `[out, r * experts]` as `[experts, out, r]`."""
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)


class GroupedExperts:
    """Runs the experts that a mixture's module holds. An adapter is applied to the tokens, and never to the weights.

    Args:
        moe: A mixture for whose experts `gate_of_experts` finds an activation.
        first: The number of the first of these experts. The adapters always hold all the layer's experts.
    """

    def __init__(self, moe: MoE, first: int = 0) -> None:
        self._moe, self._first = moe, first
        self._gate = cast(Callable[[Tensor], Tensor], gate_of_experts(moe.experts))

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Replace the module's `forward`, which takes `[tokens, hidden]` and each token's experts and weights."""
        pairs = RowPermutation(chosen, chosen.numel())
        sorted_weights = weights.flatten().index_select(0, pairs.flat_indices)
        return summed(self.run_sorted(repeated(tokens, pairs), pairs.keys, sorted_weights), pairs).to(tokens.dtype)

    def run_sorted(
        self,
        tokens: Tensor,
        experts: Tensor,
        weights: Tensor,
        sizes: list[int] | None = None,
        *,
        backward_only: bool = False,
    ) -> Tensor:
        """Take the arguments of `dispatch.Experts`, and return what that does."""
        module = self._moe.experts
        up = cast(Tensor, module.gate_up_proj)
        dtype = tokens.dtype if packings_of(module) else up.dtype
        numbers = torch.arange(len(up), dtype=experts.dtype, device=experts.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        if sizes is None and packings_of(module):  # the host needs them to upcast a few experts at a time
            sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        groups = Groups(ends, sizes)
        activations = self._gate(self._linear("gate_up_proj", tokens.to(dtype), groups, backward_only=False))
        # The routing weights are applied before the last matmul, so that backward does not need its result.
        return self._linear(
            "down_proj", (activations * weights[:, None]).to(dtype), groups, backward_only=backward_only
        )

    def _linear(self, name: str, rows: Tensor, groups: Groups, *, backward_only: bool) -> Tensor:
        module, adapter = self._moe.experts, cast(Any, self._moe.adapters.get(name))
        weight, packing = getattr(module, name), packings_of(module).get(name)
        output: Tensor = grouped_linear(rows, weight, groups, packing=packing, backward_only=backward_only)
        if adapter is None or adapter.disable_adapters:
            return output
        (scaling,), own = adapter.scaling.values(), slice(self._first, self._first + len(weight))
        down, up = adapter_weights(adapter)
        whole = adapter_factors(down, up, adapter.num_experts)
        down, up = (factor[own].to(rows.dtype).contiguous() for factor in whole)
        update: Tensor = grouped_linear(
            scaling * grouped_linear(rows, down, groups), up, groups, backward_only=backward_only
        )
        return output + update


def adapter_weights(adapter: nn.Module) -> list[Tensor]:
    """Return the A and the B of one of peft's wrappers."""
    return [next(adapter.get_submodule(half).parameters()) for half in ("lora_A", "lora_B")]
