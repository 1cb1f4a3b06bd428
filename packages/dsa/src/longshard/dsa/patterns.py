"""Attention over a window and compressed entries: which rows travel for it, as a pure function of integers.

An *entry* is a key that pools a group of a document's tokens. It belongs to the rank that holds the group's last token.
That rank's *halo* is the rows of its groups that other ranks hold.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longshard.collectives import FetchPlan
from longshard.collectives.fetch_plan import expand_runs
from longshard.dtensor import Assignment, UserError


@dataclass(frozen=True)
class KeyPattern:
    """The keys of a layer that sees a window of tokens, and its document's earlier tokens only as entries.

    Args:
        window: How many tokens a query sees, itself included.
        rate: The tokens in a group. A query sees the entries of the groups that are complete. 0 means no entries.
        overlap: How many earlier groups an entry pools beside its own.

    Raises:
        UserError: If a number is out of range.
    """

    window: int
    rate: int = 0
    overlap: int = 0

    def __post_init__(self) -> None:
        if self.window < 1 or self.rate < 0 or self.overlap < 0:
            raise UserError(f"The window must be positive, and neither rate nor overlap negative, but this is {self}.")

    @property
    def span(self) -> int:
        """The tokens that an entry pools."""
        return (1 + self.overlap) * self.rate

    def entries(self, tokens: int) -> int:
        """The entries of a document of so many tokens."""
        return tokens // self.rate if self.rate else 0


class Groups(NamedTuple):
    """The tokens of a rank's `E` entries."""

    rows: Tensor
    """int64 `[E, span]`: rows of the halo's fetch. The document's first token stands in for those before it."""
    positions: Tensor
    """int64 `[E]`: where each entry's own group begins in its document."""


class PatternPlans:
    """A layer's three fetches. They need no process group, so any number of ranks can be planned.

    Args:
        assignment: Which tokens each rank holds.
        pattern: The layer's keys.
    """

    window: FetchPlan
    """Of tokens: those in the windows of a rank's queries."""
    halo: FetchPlan
    """Of tokens: those that a rank's entries pool, and its own tokens between them."""
    entries: FetchPlan
    """Of entries: those that a rank's queries see."""

    def __init__(self, assignment: Assignment, pattern: KeyPattern) -> None:
        self._assignment, self._pattern = assignment, pattern
        self._last_tokens = _last_tokens(assignment.documents, pattern.rate)
        runs, counts = torch.cat(assignment.runs), [len(runs) for runs in assignment.runs]
        held = self._entries_before(runs)
        self._held = held.split(counts)
        self.window = FetchPlan.visible(assignment, pattern.window)

        pools, pooled = held[:, 0] < held[:, 1], torch.zeros_like(runs)
        first, last = self._last_tokens[held[pools, 0]], self._last_tokens[held[pools, 1] - 1]
        start = torch.maximum(first + 1 - pattern.span, assignment.document_starts(first))
        pooled[pools] = torch.stack([start, last + 1], 1)
        self.halo = FetchPlan(assignment.runs, pooled.split(counts))

        earliest = self._entries_before(assignment.document_starts(runs[:, 0].contiguous()))
        self.entries = FetchPlan(self._held, torch.stack([earliest, held[:, 1]], 1).split(counts))

    def window_ranges(self, rank: int) -> Tensor:
        """int32 `[S, 2]`: the tokens `[start, end)` of the whole sequence in the window of each of a rank's queries."""
        start, end = self._assignment.key_ranges(rank).long().T
        return torch.stack([torch.maximum(start, end - self._pattern.window), end], 1).int()

    def entry_ranges(self, rank: int) -> Tensor:
        """int32 `[S, 2]`: the entries `[start, end)` of the whole sequence that each of a rank's queries sees."""
        return self._entries_before(self._assignment.key_ranges(rank).long()).int()

    def groups(self, rank: int) -> Groups:
        """What a rank pools."""
        start, end = self._held[rank].T
        last = self._last_tokens[expand_runs(start, end - start)]
        first = self._assignment.document_starts(last)
        tokens = last[:, None] + torch.arange(1 - self._pattern.span, 1, device="cpu")
        rows = self.halo.renumber(rank, torch.maximum(tokens, first[:, None]))
        return Groups(rows, last + 1 - self._pattern.rate - first)

    def _entries_before(self, tokens: Tensor) -> Tensor:
        return torch.searchsorted(self._last_tokens, tokens)


def _last_tokens(documents: tuple[int, ...], rate: int) -> Tensor:
    """Of every complete group, ascending."""
    lengths = torch.tensor(documents, dtype=torch.int64, device="cpu")
    counts = lengths // rate if rate else torch.zeros_like(lengths)
    numbers = expand_runs(torch.ones_like(counts), counts)
    return (lengths.cumsum(0) - lengths).repeat_interleave(counts) + numbers * rate - 1
