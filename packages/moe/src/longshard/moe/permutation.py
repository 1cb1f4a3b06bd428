"""Copy tokens once for each of their experts or ranks, in sorted order, and add the copies up again."""

from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional


class RowPermutation:
    """Repeats each row once for each of its keys, and sorts the copies by key. `sum` adds the copies up again.

    Args:
        keys: Integers `[rows, k]`, such as each token's destination ranks or experts.
        count: The number of copies to make. Those with the highest keys are dropped.
    """

    def __init__(self, keys: Tensor, count: int) -> None:
        rows, width = keys.shape
        ordered, flat_indices = keys.flatten().sort(stable=True)
        self.keys, self.flat_indices = ordered[:count], flat_indices[:count]
        self.source_rows = self.flat_indices // width
        source_rows, self._by_source_row = self.source_rows.sort(stable=True)
        self._starts = torch.searchsorted(source_rows, torch.arange(rows, device=keys.device))

    def sum(self, copies: Tensor) -> Tensor:
        """Add up the copies of each row, in fp32 or wider."""
        # On a GPU, `index_add_` would accumulate in the copies' dtype, and in no fixed order.
        return (
            functional.embedding_bag(self._by_source_row, copies, self._starts, mode="sum") if len(copies) else copies
        )


class _Context(FunctionCtx):
    permutation: RowPermutation
    repeats: bool


class _Move(torch.autograd.Function):
    """Repeating and adding up are each other's backward."""

    @staticmethod
    def forward(ctx: _Context, rows: Tensor, permutation: RowPermutation, repeats: bool) -> Tensor:
        ctx.permutation, ctx.repeats = permutation, repeats
        return rows.index_select(0, permutation.source_rows) if repeats else permutation.sum(rows.detach())

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradient, ctx.permutation, not ctx.repeats), None, None  # type: ignore[no-untyped-call]


def repeated(rows: Tensor, permutation: RowPermutation) -> Tensor:
    """Make the sorted copies of `[rows, width]`, differentiably."""
    return cast(Tensor, _Move.apply(rows, permutation, True))  # type: ignore[no-untyped-call]


def summed(copies: Tensor, permutation: RowPermutation) -> Tensor:
    """Add up the copies of each row, differentiably."""
    return cast(Tensor, _Move.apply(copies, permutation, False))  # type: ignore[no-untyped-call]
