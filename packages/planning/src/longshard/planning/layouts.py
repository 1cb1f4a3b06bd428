"""Estimate the keys that the context-parallel ranks fetch from each other, and how evenly they share the work."""

from functools import cache
from typing import NamedTuple

from longshard.collectives import FetchPlan
from longshard.collectives.internal import ranks_per_block
from longshard.dsa import KeyPattern, PatternPlans
from longshard.dsa.internal import pieces_by_rank
from longshard.dtensor import Assignment

_MOST_TOKENS, _MOST_RANKS = 2**22, 2**10
"""Larger layouts are not built, because doing so for every mesh would take minutes."""


class FetchRows(NamedTuple):
    """The numbers of rows in one fetch of keys."""

    held: int
    """The most rows that any rank holds after the fetch."""
    forward: float
    """The most rows that any rank sends in forward."""
    backward: float
    """The most rows of gradients that any rank sends in backward."""
    forward_between: float
    """The rows per rank that the busiest machine sends to other machines in forward."""
    backward_between: float
    """The same for backward."""

    def sent(self, *, between_machines: bool) -> tuple[float, float]:
        """Return the rows sent in forward and in backward: all of them, or those that leave the machine."""
        return (self.forward_between, self.backward_between) if between_machines else (self.forward, self.backward)


class PatternFetches(NamedTuple):
    """The sizes of the three fetches in `longshard.dsa.PatternPlans`."""

    window: FetchRows
    halo: FetchRows
    entries: FetchRows


class CutPieces(NamedTuple):
    """How a layout cuts documents, which is what linear attention pays for."""

    cuts: int
    """The pieces on all ranks that continue a document."""
    continued_tokens: int
    """The most tokens that any rank has in such pieces."""


class Balance(NamedTuple):
    """The most loaded rank's work, divided by the mean over the ranks."""

    tokens: float
    """The ratio for the number of tokens."""
    pairs: float
    """The ratio for the number of pairs of a query and a key that it sees."""


@cache
def fetch_of(length: int, document: int, ranks: int, ranks_per_machine: int, window: int) -> FetchRows:
    """Plan the fetch of the keys in each query's window. A layout that is too large to make counts as an all-gather."""
    if window == length or (assignment := _assignment(length, document, ranks)) is None:
        return _all_gather(length, ranks, ranks_per_machine)
    return _planned(FetchPlan.visible(assignment, window if window < document else None), ranks_per_machine)


@cache
def pattern_fetches(
    length: int, document: int, ranks: int, ranks_per_machine: int, pattern: KeyPattern
) -> PatternFetches:
    """Plan the fetches of a layer with a window and entries. For a layout too large to make, only entries count."""
    if (assignment := _assignment(length, document, ranks)) is None:
        own = FetchRows(-(-length // ranks), 0, 0, 0, 0)
        return PatternFetches(own, own, _all_gather(pattern.entries(length), ranks, ranks_per_machine))
    plans = PatternPlans(assignment, pattern)
    return PatternFetches(*(_planned(plan, ranks_per_machine) for plan in (plans.window, plans.halo, plans.entries)))


@cache
def cut_pieces(length: int, document: int, ranks: int) -> CutPieces:
    """Count the pieces that continue a document. In a layout too large to make, each rank has two, and no others."""
    if (assignment := _assignment(length, document, ranks)) is None:
        return CutPieces(2 * ranks, -(-length // ranks))
    continued = [[piece.length for piece in own if piece.earlier] for own in pieces_by_rank(assignment)]
    return CutPieces(sum(map(len, continued)), max(map(sum, continued)))


def balance(length: int, document: int, ranks: int) -> Balance | None:
    """Measure how evenly the balanced layout shares a sequence among the ranks.

    Args:
        length: The tokens in the sequence.
        document: The tokens in each of its packed documents.
        ranks: The number of context-parallel ranks.

    Returns:
        The most loaded rank's `tokens` and visible query-key `pairs`, each divided by the mean. It is `None` for over
        2^22 tokens or 1,024 ranks, where building the layout would take too long.
    """
    if (assignment := _assignment(length, document, ranks)) is None:
        return None
    pairs = [int(assignment.key_ranges(rank).diff().sum()) for rank in range(ranks)]
    return Balance(max(assignment.sizes) * ranks / length, max(pairs) * ranks / sum(pairs))


def _all_gather(rows: int, ranks: int, ranks_per_machine: int) -> FetchRows:
    local_size, sent = ranks_per_block(range(ranks), ranks_per_machine), (ranks - 1) * -(-rows // ranks)
    between = sent / local_size if local_size < ranks else 0
    return FetchRows(rows, sent, sent, between, between)


def _planned(plan: FetchPlan, ranks_per_machine: int) -> FetchRows:
    local_size = ranks_per_block(range(len(plan.sizes)), ranks_per_machine)
    forward, backward, *by_machine = plan.traffic(ranks_per_machine)
    return FetchRows(max(plan.sizes), forward, backward, *(rows / local_size for rows in by_machine))


def _assignment(length: int, document: int, ranks: int) -> Assignment | None:
    if length > _MOST_TOKENS or ranks > _MOST_RANKS:
        return None
    return Assignment.balanced(length, ranks, [document] * (length // document) + [length % document])
