"""Which rank holds which tokens, as a pure function of integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import index
from typing import Self

import torch
from torch import Tensor

from .balancing import deal
from .errors import UserError

MAX_LENGTH = 2**31 - 1
"""Key ranges and top-k indices are int32."""


@dataclass(frozen=True, eq=False)
class Assignment:
    """A split of a packed sequence over ranks. It needs no process group, so any number of ranks can be planned."""

    order: Tensor
    """int64 `[length]`: rank 0's tokens, ascending, then rank 1's, and so on."""
    sizes: tuple[int, ...]
    """How many tokens each rank holds."""
    documents: tuple[int, ...]
    """The documents' lengths."""

    @classmethod
    def contiguous(cls, length: int, ranks: int, documents: Sequence[int] | None = None) -> Self:
        """One run a rank, in rank order, with the sizes of `torch.chunk` and `Shard`."""
        lengths = _checked_documents(length, ranks, documents)
        return cls(torch.arange(length, device="cpu"), chunk_sizes(length, ranks), lengths)

    @classmethod
    def balanced(cls, length: int, ranks: int, documents: Sequence[int] | None = None) -> Self:
        """Token counts that differ by one at most, and nearly equal numbers of visible (query, key) pairs.

        Within those limits it cuts few documents, and those near their start, so that few keys have to travel.
        """
        lengths = _checked_documents(length, ranks, documents)
        sizes = tuple(length // ranks + (rank < length % ranks) for rank in range(ranks))
        tokens = torch.arange(length, device="cpu")
        visible = tokens - _document_starts(lengths, tokens) + 1
        return cls(deal(visible, sizes), sizes, lengths)

    @staticmethod
    @lru_cache(maxsize=8)  # every layer of a model asks for the same one
    def of_sizes(sizes: tuple[int, ...]) -> "Assignment":
        """One document, in one run a rank, of these sizes."""
        return Assignment(torch.arange(sum(sizes), device="cpu"), sizes, (sum(sizes),))

    @cached_property
    def digest(self) -> int:
        """Equal for equal assignments, in every process."""
        cuts = (self.order.diff() != 1).nonzero()[:, 0]
        return hash((self.sizes, self.documents, *cuts.tolist(), *self.order[cuts + 1].tolist()))

    @cached_property
    def runs(self) -> tuple[Tensor, ...]:
        """For each rank, int64 `[runs, 2]`: its tokens, as ascending runs `[start, end)`."""
        bounds = self.order.new_tensor([0, *self.sizes]).cumsum(0)
        cuts = torch.cat([bounds, (self.order.diff() != 1).nonzero()[:, 0] + 1]).unique()
        starts = self.order[cuts[:-1]]
        runs = torch.stack([starts, starts + cuts.diff()], 1)
        return tuple(runs.split(torch.searchsorted(cuts, bounds).diff().tolist()))

    def document_starts(self, positions: Tensor) -> Tensor:
        """The first token of the document that each of the int64 `positions` lies in."""
        return _document_starts(self.documents, positions)

    def positions(self, rank: int) -> Tensor:
        """int64 `[n]`: the global indices of a rank's tokens, ascending."""
        return self.order.narrow(0, sum(self.sizes[:rank]), self.sizes[rank])

    def key_ranges(self, rank: int) -> Tensor:
        """int32 `[n, 2]`: the keys `[start, end)` that each of a rank's tokens sees."""
        positions = self.positions(rank)
        return torch.stack([self.document_starts(positions), positions + 1], 1).int()


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """The sizes in which `torch.chunk` and `Shard` cut a dimension, with 0 for the ranks that get nothing."""
    chunk = -(-length // ranks)
    return tuple(min(chunk, max(0, length - rank * chunk)) for rank in range(ranks))


def _document_starts(documents: Sequence[int], positions: Tensor) -> Tensor:
    """The first token of the document that each position lies in."""
    bounds = positions.new_tensor([0, *documents]).cumsum(0)
    return bounds[torch.searchsorted(bounds, positions, right=True) - 1]


def _checked_documents(length: int, ranks: int, documents: Sequence[int] | None) -> tuple[int, ...]:
    if not 0 <= index(length) <= MAX_LENGTH:
        raise UserError(f"The length must be between 0 and {MAX_LENGTH:,} tokens, not {length:,}.")
    if ranks < 1:
        raise UserError(f"There must be at least one rank, not {ranks}.")
    lengths = (length,) if documents is None else tuple(map(index, documents))
    if min(lengths, default=0) < 0:
        raise UserError(f"`documents` lists lengths, and {min(lengths)} is negative.")
    if sum(lengths) != length:
        raise UserError(f"`documents` lists lengths that must add up to {length}, but they add up to {sum(lengths)}.")
    return lengths
