"""Cut a sequence into pieces, and keep every rank's backward on the path of the exchanges."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from longshard.dtensor import Assignment, SequenceLayout, UserError


class Piece(NamedTuple):
    """A run of one rank's tokens inside one document."""

    start: int
    """Its first token's index in the whole sequence."""
    length: int
    rank: int
    earlier: int
    """How many tokens of its document come before it."""
    goes_on: bool
    """Whether its document has tokens after it."""


@lru_cache(maxsize=8)  # every layer of a model asks for the same ones
def pieces_by_rank(assignment: Assignment) -> tuple[tuple[Piece, ...], ...]:
    """List each rank's pieces, in the order of its tokens."""
    bounds = torch.tensor([0, *accumulate(assignment.documents)], device="cpu")
    runs = torch.cat(assignment.runs)
    owners = torch.repeat_interleave(runs.new_tensor([len(own) for own in assignment.runs]))
    run_starts, order = runs[:, 0].sort()
    cuts = torch.cat([bounds, run_starts]).unique()
    starts, ends = cuts[:-1], cuts[1:]
    ranks = owners[order][torch.searchsorted(run_starts, starts, right=True) - 1]
    columns = starts, ends - starts, ranks, starts - assignment.document_starts(starts), ~torch.isin(ends, bounds)
    by_rank: list[list[Piece]] = [[] for _ in assignment.sizes]
    for piece in map(Piece, *(column.tolist() for column in columns)):
        by_rank[piece.rank].append(piece)
    return tuple(map(tuple, by_rank))


def check_shard(name: str, tensor: Tensor, dimensions: int, layout: SequenceLayout) -> None:
    """Check that a tensor has this rank's tokens in its second dimension."""
    tokens = layout.sizes[layout.mesh.get_local_rank()]
    if tensor.ndim != dimensions or tensor.shape[1] != tokens:
        raise UserError(
            f"{name} must have {dimensions} dimensions, with this rank's {tokens} tokens in the second, but it is "
            f"{list(tensor.shape)}. Pass layout.shard(tensor, 1)."
        )


def depending_on(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Return `tensor` as a function of `others` too.

    A rank may not use what it has received, or may have nothing to send. Its backward must still take part in the
    exchange, so the path from its output to its inputs must lead through it.
    """
    return cast(Tensor, _DependingOn.apply(tensor, *others))  # type: ignore[no-untyped-call]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor | None, ...]


class _DependingOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, *others: Tensor) -> Tensor:
        # On a rank without tokens this is the inputs' only gradient, and `autograd.grad` would refuse `None`.
        empties = [None if other.numel() else torch.empty_like(other) for other in others]
        # Reading a saved tensor makes a checkpoint repeat forward's exchanges. All ranks must do so at the same point.
        ctx.save_for_backward(tensor.new_empty(0), *empties)  # type: ignore[arg-type]
        return tensor.detach()

    @staticmethod
    def backward(ctx: _Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *ctx.saved_tensors[1:]
