"""Plan the fetches of a layer that attends to a sliding window and to compressed entries.

An *entry* is a key that pools a group of a document's tokens. It belongs to the rank that holds the group's last token.
That rank's *halo* is the rows of its groups that other ranks hold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longshard.collectives import FetchPlan
from longshard.collectives.internal import expand_runs
from longshard.dtensor import Assignment, UserError


@dataclass(frozen=True)
class SlidingWindow:
    """Describes a layer whose queries see only the latest tokens of their document. An indexer selects among those.

    Args:
        window: The number of tokens that a query sees, itself included.

    Raises:
        UserError: If `window` is below 1.
    """

    window: int

    def __post_init__(self) -> None:
        if self.window < 1:
            raise UserError(f"A window holds at least the query's own token, so it cannot be {self.window}.")


@dataclass(frozen=True)
class KeyPattern:
    """Describes a layer whose queries see a sliding window of tokens, and compressed entries of their document.

    An entry is one key that pools a group of consecutive tokens, as in DeepSeek-V4.

    Args:
        window: The number of tokens that a query sees, itself included.
        rate: The number of tokens in a group. A query sees the entries of the groups that are complete. 0 means that
            there are no entries.
        overlap: The number of earlier groups that an entry pools in addition to its own.

    Raises:
        UserError: If `window` is below 1, or another number is negative.
    """

    window: int
    rate: int = 0
    overlap: int = 0

    def __post_init__(self) -> None:
        if self.window < 1 or self.rate < 0 or self.overlap < 0:
            raise UserError(f"The window must be positive, and neither rate nor overlap negative, but this is {self}.")

    @property
    def span(self) -> int:
        """The number of tokens that an entry pools."""
        return (1 + self.overlap) * self.rate

    def entries(self, tokens: int) -> int:
        """Count the entries of a document.

        Args:
            tokens: The document's length.

        Returns:
            Its number of complete groups.
        """
        return tokens // self.rate if self.rate else 0


@dataclass(frozen=True)
class Pools:
    """Describes a layer whose queries see all earlier tokens, and whose indexer has one key for each pool of them.

    Args:
        size: The number of consecutive tokens in a pool. Pools count from the start of their document.

    Raises:
        UserError: If `size` is below 1.
    """

    size: int

    def __post_init__(self) -> None:
        if self.size < 1:
            raise UserError(f"A pool holds at least one token, so its size cannot be {self.size}.")


Pattern = KeyPattern | SlidingWindow | Pools | None
"""Which keys a layer has. With `None`, attention and the indexer both have one for each earlier token."""


def selectable_keys(pattern: Pattern, tokens: int) -> int:
    """Count attention's keys that a selection is made from, for the last query of a document of so many tokens."""
    if isinstance(pattern, KeyPattern):
        return pattern.entries(tokens)
    return min(tokens, pattern.window) if isinstance(pattern, SlidingWindow) else tokens


def window_ranges(assignment: Assignment, rank: int, window: int) -> Tensor:
    """Return the tokens `[start, end)` in the window of each of a rank's queries, int32 `[S, 2]`."""
    start, end = assignment.key_ranges(rank).long().T
    return torch.stack([torch.maximum(start, end - window), end], 1).int()


class Groups(NamedTuple):
    """The tokens of a rank's `E` entries."""

    rows: Tensor
    """int64 `[E, span]`: rows of the halo's fetch. Positions before a document's start repeat its first token."""
    positions: Tensor
    """int64 `[E]`: where each entry's own group begins in its document."""


class PatternPlans:
    """The three fetches of a layer with a `KeyPattern`. They need no process group.

    Args:
        assignment: Which tokens each rank holds.
        pattern: The layer's window and entries.
    """

    window: FetchPlan
    """Fetches the tokens in the windows of a rank's queries."""
    halo: FetchPlan
    """Fetches the tokens that a rank's entries pool, and its own tokens between them."""
    entries: FetchPlan
    """Fetches the entries that a rank's queries see."""
    last_tokens: Tensor
    """int64: the last token that each of the sequence's entries pools."""

    def __init__(self, assignment: Assignment, pattern: KeyPattern) -> None:
        self._assignment, self._pattern = assignment, pattern
        self.last_tokens = _last_tokens(assignment.documents, pattern.rate)
        runs, counts = torch.cat(assignment.runs), [len(runs) for runs in assignment.runs]
        held = self._entries_before(runs)
        self._held = held.split(counts)
        self.window = FetchPlan.visible(assignment, pattern.window)

        has_entries, pooled = held[:, 0] < held[:, 1], torch.zeros_like(runs)
        first, last = self.last_tokens[held[has_entries, 0]], self.last_tokens[held[has_entries, 1] - 1]
        start = torch.maximum(first + 1 - pattern.span, assignment.document_starts(first))
        pooled[has_entries] = torch.stack([start, last + 1], 1)
        self.halo = FetchPlan(assignment.runs, pooled.split(counts))

        earliest = self._entries_before(assignment.document_starts(runs[:, 0].contiguous()))
        self.entries = FetchPlan(self._held, torch.stack([earliest, held[:, 1]], 1).split(counts))

    def window_ranges(self, rank: int) -> Tensor:
        """List the window of each of a rank's queries.

        Args:
            rank: The rank, counted within the ranks that share the sequence.

        Returns:
            int32 `[S, 2]`: ranges `[start, end)` of the whole sequence's tokens.
        """
        return window_ranges(self._assignment, rank, self._pattern.window)

    def entry_ranges(self, rank: int) -> Tensor:
        """List the entries that each of a rank's queries sees.

        Args:
            rank: The rank, counted within the ranks that share the sequence.

        Returns:
            int32 `[S, 2]`: ranges `[start, end)` of the whole sequence's entries.
        """
        return self._entries_before(self._assignment.key_ranges(rank).long()).int()

    def groups(self, rank: int) -> Groups:
        """List the tokens that each of a rank's `E` entries pools.

        Args:
            rank: The rank, counted within the ranks that share the sequence.

        Returns:
            `rows`, int64 `[E, span]`, which are rows of the halo's fetch, and `positions`, int64 `[E]`, where each
            entry's own group begins in its document.
        """
        start, end = self._held[rank].T
        last = self.last_tokens[expand_runs(start, end - start)]
        first = self._assignment.document_starts(last)
        tokens = last[:, None] + torch.arange(1 - self._pattern.span, 1, device="cpu")
        rows = self.halo.renumber(rank, torch.maximum(tokens, first[:, None]))
        return Groups(rows, last + 1 - self._pattern.rate - first)

    def _entries_before(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self.last_tokens, tokens)


def _last_tokens(documents: tuple[int, ...], rate: int) -> Tensor:
    """Return the last token of every complete group, ascending."""
    lengths = torch.tensor(documents, dtype=torch.int64, device="cpu")
    counts = lengths // rate if rate else torch.zeros_like(lengths)
    numbers = expand_runs(torch.ones_like(counts), counts)
    return (lengths.cumsum(0) - lengths).repeat_interleave(counts) + numbers * rate - 1
