"""Turn the pieces' summaries into the state before each piece, in two exchanges.

Each rank takes a share of the heads, and follows those along every document. So no rank waits for a chain of others,
and what it receives hardly grows with the number of ranks.
"""

from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from longshard.collectives import Pending, start_exchange
from longshard.dtensor import Assignment

from .pieces import Piece, depending_on, pieces_by_rank


class StateRoutes:
    """Who sends what. In both exchanges, a row is one head of one piece.

    Args:
        assignment: Which tokens each rank holds.
        heads: The number of value heads.
    """

    def __init__(self, assignment: Assignment, heads: int) -> None:
        by_rank = pieces_by_rank(assignment)
        self.shares = [heads // len(by_rank) + (rank < heads % len(by_rank)) for rank in range(len(by_rank))]
        """How many heads each rank follows."""
        self.summarized = [[piece for piece in own if piece.goes_on] for own in by_rank]
        """Each rank's pieces that send a summary."""
        self.continued = [[piece for piece in own if piece.earlier] for own in by_rank]
        """Each rank's pieces that receive a state."""

    def summary_splits(self, rank: int) -> tuple[list[int], list[int]]:
        """Return the rows of summaries that a rank sends to each rank, and those that it receives from each."""
        sent = [share * len(self.summarized[rank]) for share in self.shares]
        return sent, [self.shares[rank] * len(own) for own in self.summarized]

    def state_splits(self, rank: int) -> tuple[list[int], list[int]]:
        """Return the rows of states that a rank sends to each rank, and those that it receives from each."""
        sent = [self.shares[rank] * len(own) for own in self.continued]
        return sent, [share * len(self.continued[rank]) for share in self.shares]


state_routes = lru_cache(maxsize=8)(StateRoutes)


def send_summaries(summaries: Tensor, routes: StateRoutes, group: dist.ProcessGroup) -> Pending:
    """Start to send this rank's summaries `[N, pieces, B, D, V + D]`, which are `U` and `M` side by side."""
    return start_exchange([summaries.flatten(0, 1)], *routes.summary_splits(group.rank()), group)


def send_states(received: Tensor, routes: StateRoutes, group: dist.ProcessGroup) -> Pending:
    """Scan the summaries that have arrived, and start to send each piece its state, as rows `[B, D, V]`."""
    share, (width, columns) = routes.shares[group.rank()], received.shape[-2:]
    # A GPU may be allowed to round fp32 matmuls to TF32, and this error would add up along the document.
    exact = received.double() if received.is_cuda else received
    summaries: dict[Piece, Tensor] = {}
    for pieces, rows in zip(routes.summarized, exact.split(routes.summary_splits(group.rank())[1]), strict=True):
        summaries |= dict(zip(pieces, rows.unflatten(0, (share, len(pieces))).unbind(1), strict=True))
    states: dict[int, Tensor] = {}  # by the token that they come before
    for piece in sorted(summaries):
        added, transition = summaries[piece].split([columns - width, width], -1)
        states[piece.start + piece.length] = advance(states[piece.start], added, transition) if piece.earlier else added
    by_target = [
        torch.stack([states[piece.start] for piece in own], 1).flatten(0, 1) for own in routes.continued if own
    ]
    outgoing = depending_on(torch.cat(by_target).to(received.dtype), [received])
    return start_exchange([outgoing], *routes.state_splits(group.rank()), group)


def advance(state: Tensor, added: Tensor, transition: Tensor) -> Tensor:
    """Return the state after a piece, from the one before it and the piece's summary."""
    return added + transition @ state
