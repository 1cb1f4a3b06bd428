"""The all-to-all of Ulysses, which exchanges a shard of the tokens for a shard of the heads, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.dtensor import Assignment, SequenceLayout, UserError

from .arguments import check_list, check_tokens
from .pending import Pending, Tensors, Transfer
from .rows import RowFormat, exchange_rows
from .token_maps import token_maps


def start_all_to_all(
    tensors: Sequence[Tensor], layout: SequenceLayout, seq_dim: int = 1, head_dim: int = 2, *, reverse: bool = False
) -> Pending:
    """Start to exchange a shard of the tokens for a shard of the heads, and return at once.

    All tensors go in one collective. Every rank of the layout's mesh must make this call.

    Args:
        tensors: Tensors with this rank's tokens and all heads, such as `[B, n, N, D]`. Their dtypes may differ.
        layout: Which tokens each rank holds.
        seq_dim: The dimension of the tokens.
        head_dim: The dimension of the heads.
        reverse: Whether to go the other way, from a shard of the heads to a shard of the tokens.

    Returns:
        A `Pending`. Its `wait()` returns all tokens, in global order, for this rank's share of the heads, such as
        `[B, length, N / ranks, D]`. With `reverse`, the two shapes are swapped.

    Raises:
        UserError: If a tensor does not have the layout's number of tokens, or the ranks cannot share the heads evenly.
    """
    check_tokens(tensors, seq_dim, layout, whole=reverse)
    check_list(tensors, head_dim)
    for tensor in tensors:
        if seq_dim % tensor.ndim == head_dim % tensor.ndim:
            raise UserError(f"seq_dim={seq_dim} and head_dim={head_dim} are one dimension of {tuple(tensor.shape)}.")
        if not reverse and tensor.shape[head_dim] % layout.mesh.size():
            raise UserError(f"{tensor.shape[head_dim]} heads cannot be split evenly over {layout.mesh.size()} ranks.")
    return Pending(tensors, _AllToAllRoute(layout.mesh.get_group(), layout.assignment, seq_dim, head_dim, reverse))


@dataclass
class _AllToAllRoute:
    group: dist.ProcessGroup
    assignment: Assignment
    seq_dim: int
    head_dim: int
    reverse: bool
    name: str = "all_to_all"

    def send(self, tensors: Sequence[Tensor]) -> Transfer:
        return self._to_tokens(tensors) if self.reverse else self._to_heads(tensors)

    def send_backward(self, gradients: Sequence[Tensor]) -> Transfer:
        return self._to_heads(gradients) if self.reverse else self._to_tokens(gradients)

    def _to_heads(self, tensors: Sequence[Tensor]) -> Transfer:
        ranks, sizes = self.group.size(), self.assignment.sizes
        local_tokens = sizes[self.group.rank()]
        parts = [torch.cat(t.tensor_split(ranks, self.head_dim), self.seq_dim) for t in tensors]
        rows = RowFormat(parts, self.seq_dim)
        received, work = exchange_rows(
            rows.pack(parts, ranks * local_tokens), [local_tokens] * ranks, sizes, self.group
        )
        return Transfer(work, lambda: rows.unpack(received, order=token_maps(self.assignment, received.device).packed))

    def _to_tokens(self, tensors: Sequence[Tensor]) -> Transfer:
        ranks, sizes, rows = self.group.size(), self.assignment.sizes, RowFormat(tensors, self.seq_dim)
        parts = rows.pack(tensors, sum(sizes), order=token_maps(self.assignment, tensors[0].device).tokens)
        received, work = exchange_rows(parts, sizes, [sizes[self.group.rank()]] * ranks, self.group)

        def join_heads() -> Tensors:
            return tuple(torch.cat(t.tensor_split(ranks, self.seq_dim), self.head_dim) for t in rows.unpack(received))

        return Transfer(work, join_heads)
