"""How a sequence lies on the CP ranks: the keys that they fetch, and how evenly they share the work."""

from functools import cache
from typing import NamedTuple

from longshard.collectives import FetchPlan
from longshard.collectives.machines import ranks_together
from longshard.dsa.patterns import KeyPattern, PatternPlans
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

    def sent(self, *, between_machines: bool) -> tuple[float, float]:
        """In forward and in backward: all rows, or those that leave the machine."""
        return (self.forward_between, self.backward_between) if between_machines else (self.forward, self.backward)


class PatternFetches(NamedTuple):
    """The three of `longshard.dsa.patterns.PatternPlans`."""

    window: Fetch
    halo: Fetch
    entries: Fetch


class Balance(NamedTuple):
    """The fullest rank's share, over the mean."""

    tokens: float
    pairs: float
    """Pairs of a query and a key that it sees."""


@cache
def fetch_of(length: int, document: int, ranks: int, ranks_per_machine: int) -> Fetch:
    """Plan the fetch for packed documents. One document, or a layout too large to make, counts as an all-gather."""
    if document == length or (assignment := _assignment(length, document, ranks)) is None:
        return _all_gather(length, ranks, ranks_per_machine)
    return _planned(FetchPlan.visible(assignment), ranks_per_machine)


@cache
def pattern_fetches(
    length: int, document: int, ranks: int, ranks_per_machine: int, pattern: KeyPattern
) -> PatternFetches:
    """The same for a layer with a window and entries. Beside the entries, too large a layout sends next to nothing."""
    if (assignment := _assignment(length, document, ranks)) is None:
        own = Fetch(-(-length // ranks), 0, 0, 0, 0)
        return PatternFetches(own, own, _all_gather(pattern.entries(length), ranks, ranks_per_machine))
    plans = PatternPlans(assignment, pattern)
    return PatternFetches(*(_planned(plan, ranks_per_machine) for plan in (plans.window, plans.halo, plans.entries)))


def balance(length: int, document: int, ranks: int) -> Balance | None:
    """Compare the fullest rank with the mean, unless the layout is too large to make."""
    if (assignment := _assignment(length, document, ranks)) is None:
        return None
    pairs = [int(assignment.key_ranges(rank).diff().sum()) for rank in range(ranks)]
    return Balance(max(assignment.sizes) * ranks / length, max(pairs) * ranks / sum(pairs))


def _all_gather(rows: int, ranks: int, ranks_per_machine: int) -> Fetch:
    together, sent = ranks_together(range(ranks), ranks_per_machine), (ranks - 1) * -(-rows // ranks)
    between = sent / together if together < ranks else 0
    return Fetch(rows, sent, sent, between, between)


def _planned(plan: FetchPlan, ranks_per_machine: int) -> Fetch:
    together = ranks_together(range(len(plan.sizes)), ranks_per_machine)
    forward, backward, *by_machine = plan.traffic(ranks_per_machine)
    return Fetch(max(plan.sizes), forward, backward, *(rows / together for rows in by_machine))


def _assignment(length: int, document: int, ranks: int) -> Assignment | None:
    if length > _MOST_TOKENS or ranks > _MOST_RANKS:
        return None
    return Assignment.balanced(length, ranks, [document] * (length // document) + [length % document])
