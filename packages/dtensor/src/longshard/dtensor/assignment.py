"""The split of a sequence's tokens over ranks, computed on the host without a process group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import index
from typing import Self

import torch
from torch import Tensor

from .balancing import balance_tokens
from .errors import UserError

MAX_LENGTH = 2**31 - 1
"""The longest sequence. Key ranges and top-k indices are int32."""


@dataclass(frozen=True, eq=False)
class Assignment:
    """A split of a packed sequence over ranks.

    It needs no process group, so one process can plan for any number of ranks. Make one with `contiguous` or
    `balanced`. All its tensors are on the host.
    """

    order: Tensor
    """int64 `[length]`: the global indices of rank 0's tokens, ascending, then rank 1's, and so on."""
    sizes: tuple[int, ...]
    """The number of tokens on each rank."""
    documents: tuple[int, ...]
    """The length of each document, in order."""

    @classmethod
    def contiguous(cls, length: int, ranks: int, documents: Sequence[int] | None = None) -> Self:
        """Give each rank one consecutive run of tokens, in rank order, as `torch.chunk` and `Shard` do.

        Args:
            length: The number of tokens in the sequence.
            ranks: The number of ranks.
            documents: The lengths of the packed documents. By default the sequence is one document.

        Returns:
            The assignment.

        Raises:
            UserError: If a number is out of range, or the documents do not add up to `length`.
        """
        lengths = _checked_documents(length, ranks, documents)
        return cls(torch.arange(length, device="cpu"), chunk_sizes(length, ranks), lengths)

    @classmethod
    def balanced(cls, length: int, ranks: int, documents: Sequence[int] | None = None) -> Self:
        """Give the ranks equal numbers of tokens, and nearly equal numbers of visible (query, key) pairs.

        Token counts differ by one at most. Within those limits it cuts few documents, and cuts them near their start,
        so that few keys have to be sent to other ranks.

        Args:
            length: The number of tokens in the sequence.
            ranks: The number of ranks.
            documents: The lengths of the packed documents. By default the sequence is one document.

        Returns:
            The assignment.

        Raises:
            UserError: If a number is out of range, or the documents do not add up to `length`.
        """
        lengths = _checked_documents(length, ranks, documents)
        sizes = tuple(length // ranks + (rank < length % ranks) for rank in range(ranks))
        tokens = torch.arange(length, device="cpu")
        visible = tokens - _document_starts(lengths, tokens) + 1
        return cls(balance_tokens(visible, sizes), sizes, lengths)

    @staticmethod
    @lru_cache(maxsize=8)  # every layer of a model asks for the same one
    def of_sizes(sizes: tuple[int, ...]) -> "Assignment":
        """Split one document into consecutive runs of the given sizes.

        Args:
            sizes: The number of tokens on each rank.

        Returns:
            The assignment.
        """
        return Assignment(torch.arange(sum(sizes), device="cpu"), sizes, (sum(sizes),))

    @cached_property
    def digest(self) -> int:
        """A hash that is equal for equal assignments, also in other processes."""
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
        """Find where the documents of some tokens begin.

        Args:
            positions: int64 of any shape: global token indices.

        Returns:
            The global index of the first token of each one's document, in the same shape.
        """
        return _document_starts(self.documents, positions)

    def positions(self, rank: int) -> Tensor:
        """List the tokens of one rank.

        Args:
            rank: The rank, counted within the ranks that share the sequence.

        Returns:
            int64 `[sizes[rank]]`: the global indices of its tokens, ascending.
        """
        return self.order.narrow(0, sum(self.sizes[:rank]), self.sizes[rank])

    def key_ranges(self, rank: int) -> Tensor:
        """List the keys that each of a rank's tokens sees under causal attention within documents.

        Args:
            rank: The rank, counted within the ranks that share the sequence.

        Returns:
            int32 `[sizes[rank], 2]`: the range `[start, end)` of global key indices for each token.
        """
        positions = self.positions(rank)
        return torch.stack([self.document_starts(positions), positions + 1], 1).int()


def chunk_sizes(length: int, ranks: int) -> tuple[int, ...]:
    """Compute the sizes into which `torch.chunk` and `Shard` cut a dimension.

    Args:
        length: The size of the dimension.
        ranks: The number of parts.

    Returns:
        One size for each rank. It is 0 for a rank that gets nothing.
    """
    chunk = -(-length // ranks)
    return tuple(min(chunk, max(0, length - rank * chunk)) for rank in range(ranks))


def _document_starts(documents: Sequence[int], positions: Tensor) -> Tensor:
    """Return the first token of the document that each position lies in."""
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
