"""Which rows each rank fetches from which other, as a pure function of integers.

Planning works on runs `[start, end)`, of which a rank has a few, so its cost does not depend on the number of rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longshard.dtensor import Assignment, UserError

from .machines import ranks_together

Runs = Tensor | Sequence[tuple[int, int]]
"""Integers `[runs, 2]`, on the host: the rows `[start, end)`."""


class Pieces(NamedTuple):
    """Runs of rows that one rank holds and one rank wants, by target and then by first row. Each is int64 `[n]`."""

    source: Tensor
    target: Tensor
    start: Tensor
    length: Tensor
    offset: Tensor
    """Where the piece begins in its source's shard."""

    def select(self, which: Tensor) -> "Pieces":
        return Pieces(*(column[which] for column in self))


class Traffic(NamedTuple):
    """The rows that a fetch sends. An all-gather counts as a ring."""

    forward: int
    """From the busiest rank."""
    backward: int
    forward_between: int
    """From the busiest machine to the others."""
    backward_between: int


class FetchPlan:
    """Which rows of a sharded sequence each rank gets from `start_fetch`.

    Every rank makes the same plan by itself, once a batch. It needs no process group, so any number of ranks can be
    planned.

    Args:
        held: For each rank, the ascending runs of rows that its shard consists of. All ranks' runs together cover the
            rows from 0 on, each once.
        wanted: For each rank, the runs of rows that it fetches, its own among them. They may overlap, be empty, and
            come in any order.

    Raises:
        UserError: If the runs are malformed, or a rank wants a row that none holds.
    """

    held_sizes: tuple[int, ...]
    """How many rows each rank holds."""
    sizes: tuple[int, ...]
    """How many rows each rank has after the fetch."""
    counts: Tensor
    """int64 `[ranks, ranks]`: how many of the first rank's rows the second wants."""

    def __init__(self, held: Sequence[Runs], wanted: Sequence[Runs]) -> None:
        ranks = len(held)
        if ranks < 1 or len(wanted) != ranks:
            raise UserError(f"held and wanted need one entry for each rank, but have {ranks} and {len(wanted)}.")
        owner, start, end = _table("held", held)
        lengths, ascending = end - start, start.argsort()
        if (start[ascending] != exclusive_cumsum(lengths[ascending])).any():
            raise UserError("The runs in held must cover the rows from 0 on, each once.")
        if ((owner.diff() == 0) & (start.diff() < 0)).any():
            raise UserError("Each rank's runs in held must be ascending.")
        held_sizes = lengths.new_zeros(ranks).index_add_(0, owner, lengths)
        offsets = exclusive_cumsum(lengths) - exclusive_cumsum(held_sizes)[owner]
        self.held_sizes = tuple(held_sizes.tolist())

        owner, start, end, offsets = (column[ascending] for column in (owner, start, end, offsets))
        target, first, last = _merged(*_table("wanted", wanted), sum(self.held_sizes))
        # Each wanted run meets a stretch of consecutive held runs, and gives a piece for each.
        lowest = torch.searchsorted(end, first, right=True)
        met = torch.searchsorted(start, last) - lowest
        want, hold = torch.repeat_interleave(met), expand_runs(lowest, met)
        begin, stop = torch.maximum(first[want], start[hold]), torch.minimum(last[want], end[hold])
        self.pieces = Pieces(owner[hold], target[want], begin, stop - begin, offsets[hold] + begin - start[hold])

        pairs = self.pieces.source * ranks + self.pieces.target
        self.counts = lengths.new_zeros(ranks * ranks).index_add_(0, pairs, self.pieces.length).view(ranks, ranks)
        self.sizes = tuple(self.counts.sum(0).tolist())

    @classmethod
    def visible(cls, assignment: Assignment, window: int | None = None) -> Self:
        """Plan to fetch the tokens that each rank's queries see: those of their documents, up to themselves.

        Args:
            assignment: Which tokens each rank holds, such as `layout.assignment`.
            window: If given, a query sees only so many tokens, itself included.

        Raises:
            UserError: If `window` is not positive.
        """
        if window is not None and window < 1:
            raise UserError(f"A window holds at least the query's own token, so it cannot be {window}.")
        start, end = torch.cat(assignment.runs).T.contiguous()
        first = assignment.document_starts(start)
        first = first if window is None else torch.maximum(first, start + 1 - window)
        return cls(assignment.runs, torch.stack([first, end], 1).split([len(runs) for runs in assignment.runs]))

    def rows(self, rank: int) -> Tensor:
        """int64 `[sizes[rank]]`: the rows of the whole sequence that a rank has after the fetch, ascending."""
        if not 0 <= rank < len(self.sizes):
            raise UserError(f"The plan has no rank {rank}, but {len(self.sizes)} ranks. Pass mesh.get_local_rank().")
        mine = self.pieces.select(self.pieces.target == rank)
        return expand_runs(mine.start, mine.length)

    def renumber(self, rank: int, rows: Tensor) -> Tensor:
        """Turn rows of the whole sequence, or ranges `[start, end)` of them, into a rank's fetched rows.

        Args:
            rank: The rank that fetches.
            rows: Integers of any shape, on the host.

        Returns:
            How many fetched rows lie before each, in the same shape and dtype.
        """
        return torch.searchsorted(self.rows(rank), rows.long().contiguous()).to(rows.dtype)

    def takes_all_gather(self, together: int) -> bool:
        """Whether an all-gather beats an all-to-all, if a machine has `together` adjacent ranks.

        An all-to-all sends a row to a machine once for each rank there that wants it, where a ring sends it once.
        """
        ranks, length = len(self.sizes), sum(self.held_sizes)
        longest, between = max(self.held_sizes), self._crossing(together)
        # An all-gather pads every shard to the longest.
        mostly_wanted = 2 * int(self._crossing(1).sum()) >= (ranks - 1) * length and ranks * longest <= 2 * length
        return mostly_wanted or int(max(between.sum(0).max(), between.sum(1).max())) > (ranks - 1) * longest

    def traffic(self, ranks_per_machine: int = 8) -> Traffic:
        """The rows that travel, if machines of so many ranks hold the ranks in order."""
        ranks, length = len(self.sizes), sum(self.held_sizes)
        together = ranks_together(range(ranks), ranks_per_machine)
        pairs, between = self._crossing(1), self._crossing(together)
        direct = Traffic(*(int(counts.sum(dim).max()) for counts in (pairs, between) for dim in (1, 0)))
        if not self.takes_all_gather(together):
            return direct
        ring = (ranks - 1) * max(self.held_sizes)
        gathered = direct._replace(forward=ring, forward_between=ring if together < ranks else 0)
        if together in (1, ranks):
            return gathered
        fewest = min(sum(self.held_sizes[first : first + together]) for first in range(0, ranks, together))
        return gathered._replace(backward=length - min(self.held_sizes), backward_between=length - fewest)

    def _crossing(self, together: int) -> Tensor:
        """`counts` for blocks of so many ranks, without the rows that stay in their block."""
        blocks = len(self.sizes) // together
        return self.counts.view(blocks, together, blocks, together).sum((1, 3)).fill_diagonal_(0)


def exclusive_cumsum(lengths: Tensor) -> Tensor:
    """Where each run begins, if they are laid end to end."""
    return lengths.cumsum(0) - lengths


def expand_runs(starts: Tensor, lengths: Tensor) -> Tensor:
    """The rows of these runs, one run after the other."""
    shifts = (starts - exclusive_cumsum(lengths)).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), device="cpu"))


def _table(name: str, by_rank: Sequence[Runs]) -> tuple[Tensor, Tensor, Tensor]:
    """The rank, the start and the end of every run that is not empty."""
    tables = [torch.as_tensor(runs, device="cpu") for runs in by_rank]
    if any(table.numel() and (table.shape[1:] != (2,) or table.is_floating_point()) for table in tables):
        raise UserError(f"For each rank, {name} must list integer pairs (start, end).")
    start, end = torch.cat([table.long().reshape(-1, 2) for table in tables]).T
    if ((start < 0) | (end < start)).any():
        raise UserError(f"Every run in {name} needs 0 <= start <= end.")
    rank = torch.repeat_interleave(start.new_tensor([table.numel() // 2 for table in tables]))
    filled = start < end
    return rank[filled], start[filled], end[filled]


def _merged(rank: Tensor, start: Tensor, end: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each rank's runs in ascending order, with those that overlap or touch joined."""
    if (end > length).any():
        raise UserError(f"A rank wants rows up to {int(end.max())}, but the ranks hold only {length}.")
    # Shifted apart, all ranks' runs merge in one pass.
    shift = rank * (length + 1)
    start, order = (start + shift).sort()
    end, shift = (end + shift)[order].cummax(0).values, shift[order]
    opens = start > torch.cat([end.new_full((1,), -1), end])[:-1]
    return rank[order][opens], (start - shift)[opens], (end - shift)[opens.roll(-1)]
