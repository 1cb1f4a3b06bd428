"""How a sequence lies on the CP ranks: the keys that they fetch, and how evenly they share the work."""

from functools import cache
from typing import NamedTuple

from longshard.collectives import FetchPlan
from longshard.collectives.machines import ranks_together
from longshard.dtensor import Assignment

_MOST_TOKENS, _MOST_RANKS = 2**22, 2**10
"""Laying out more, for every mesh, would take minutes."""


class Fetch(NamedTuple):
    """Counts of rows."""

    held: int
    """By the fullest rank, afterwards."""
    forward: float
    """Sent by the busiest rank."""
    backward: float
    forward_between: float
    """Sent to other machines by a rank of the busiest machine."""
    backward_between: float


class Balance(NamedTuple):
    """The fullest rank's share, over the mean."""

    tokens: float
    pairs: float
    """Pairs of a query and a key that it sees."""


@cache
def fetch_of(length: int, document: int, ranks: int, ranks_per_machine: int) -> Fetch:
    """Plan the fetch for packed documents. One document, or a layout too large to make, counts as an all-gather."""
    together = ranks_together(range(ranks), ranks_per_machine)
    if document == length or (assignment := _assignment(length, document, ranks)) is None:
        sent = (ranks - 1) * -(-length // ranks)
        between = sent / together if together < ranks else 0
        return Fetch(length, sent, sent, between, between)
    plan = FetchPlan.visible(assignment)
    forward, backward, *by_machine = plan.traffic(ranks_per_machine)
    return Fetch(max(plan.sizes), forward, backward, *(rows / together for rows in by_machine))


def balance(length: int, document: int, ranks: int) -> Balance | None:
    """Compare the fullest rank with the mean, unless the layout is too large to make."""
    if (assignment := _assignment(length, document, ranks)) is None:
        return None
    pairs = [int(assignment.key_ranges(rank).diff().sum()) for rank in range(ranks)]
    return Balance(max(assignment.sizes) * ranks / length, max(pairs) * ranks / sum(pairs))


def _assignment(length: int, document: int, ranks: int) -> Assignment | None:
    if length > _MOST_TOKENS or ranks > _MOST_RANKS:
        return None
    return Assignment.balanced(length, ranks, [document] * (length // document) + [length % document])
