"""Plan which rows each rank fetches from which other, on the host and without a process group.

Planning works on runs `[start, end)`, of which each rank has a few, so its cost does not depend on the number of rows.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longshard.dtensor import Assignment, UserError

from .machines import ranks_per_block

Runs = Tensor | Sequence[tuple[int, int]]
"""Integers `[runs, 2]`, on the host. Each pair stands for the rows `[start, end)`."""


class Segments(NamedTuple):
    """Runs of rows that go from one rank to one rank, sorted by target and then by row. Each field is int64 `[n]`."""

    source: Tensor
    target: Tensor
    start: Tensor
    length: Tensor
    offset: Tensor
    """Where the segment begins in its source's shard."""

    def select(self, which: Tensor) -> "Segments":
        """Return the segments that a mask or an index tensor selects."""
        return Segments(*(column[which] for column in self))


class Traffic(NamedTuple):
    """The number of rows that a fetch sends. An all-gather is counted as a ring."""

    forward: int
    """The rows that the busiest rank sends in forward."""
    backward: int
    """The rows that the busiest rank sends in backward."""
    forward_between: int
    """The rows that the busiest machine sends to other machines in forward."""
    backward_between: int
    """The rows that the busiest machine sends to other machines in backward."""


class FetchPlan:
    """Says which rows of a sharded sequence each rank gets from `start_fetch`.

    Every rank computes the same plan by itself, once per batch. It needs no process group, so one process can plan for
    any number of ranks. For causal attention, use `FetchPlan.visible`.

    Args:
        held: For each rank, the ascending runs of rows that its shard consists of. All ranks' runs together cover the
            rows from 0 on, each once.
        wanted: For each rank, the runs of rows that it fetches, including those of its own that it needs. They may
            overlap, be empty, and come in any order.

    Raises:
        UserError: If the runs are malformed, or a rank wants a row that none holds.
    """

    held_sizes: tuple[int, ...]
    """How many rows each rank holds."""
    sizes: tuple[int, ...]
    """How many rows each rank has after the fetch."""
    counts: Tensor
    """int64 `[ranks, ranks]`: entry `[a, b]` is the number of rank `a`'s rows that rank `b` wants."""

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
        # Each wanted run overlaps some consecutive held runs, and gives one segment for each of them.
        lowest = torch.searchsorted(end, first, right=True)
        overlaps = torch.searchsorted(start, last) - lowest
        wanted_run, held_run = torch.repeat_interleave(overlaps), expand_runs(lowest, overlaps)
        begin, stop = torch.maximum(first[wanted_run], start[held_run]), torch.minimum(last[wanted_run], end[held_run])
        self.segments = Segments(
            owner[held_run], target[wanted_run], begin, stop - begin, offsets[held_run] + begin - start[held_run]
        )

        pairs = self.segments.source * ranks + self.segments.target
        self.counts = lengths.new_zeros(ranks * ranks).index_add_(0, pairs, self.segments.length).view(ranks, ranks)
        self.sizes = tuple(self.counts.sum(0).tolist())

    @classmethod
    def visible(cls, assignment: Assignment, window: int | None = None) -> Self:
        """Plan to fetch the tokens that each rank's queries see: those of their documents, up to themselves.

        Args:
            assignment: Which tokens each rank holds, such as `layout.assignment`.
            window: If given, a query sees only the latest `window` tokens, itself included.

        Returns:
            The plan.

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
        """List the rows that a rank has after the fetch.

        Args:
            rank: The rank, counted within the plan's ranks.

        Returns:
            int64 `[sizes[rank]]`: row numbers in the whole sequence, ascending, on the host.

        Raises:
            UserError: If the plan has no such rank.
        """
        if not 0 <= rank < len(self.sizes):
            raise UserError(f"The plan has no rank {rank}, but {len(self.sizes)} ranks. Pass mesh.get_local_rank().")
        incoming = self.segments.select(self.segments.target == rank)
        return expand_runs(incoming.start, incoming.length)

    def renumber(self, rank: int, rows: Tensor) -> Tensor:
        """Convert rows of the whole sequence, or ranges `[start, end)` of them, to rows of a rank's fetched tensors.

        Args:
            rank: The rank that fetches.
            rows: Integers of any shape, on the host.

        Returns:
            For each, the number of fetched rows that lie before it, in the same shape and dtype.

        Raises:
            UserError: If the plan has no such rank.
        """
        return torch.searchsorted(self.rows(rank), rows.long().contiguous()).to(rows.dtype)

    def takes_all_gather(self, local_size: int) -> bool:
        """Choose between an all-gather and an all-to-all.

        An all-to-all sends a row to a machine once for each rank there that wants it, whereas a ring sends it once.

        Args:
            local_size: The number of adjacent ranks that share a machine. It divides the number of ranks.

        Returns:
            Whether the fetch uses an all-gather.
        """
        ranks, length = len(self.sizes), sum(self.held_sizes)
        longest, between_machines = max(self.held_sizes), self._counts_between(local_size)
        # An all-gather pads every shard to the longest.
        mostly_wanted = 2 * int(self._counts_between(1).sum()) >= (ranks - 1) * length and ranks * longest <= 2 * length
        return (
            mostly_wanted
            or int(max(between_machines.sum(0).max(), between_machines.sum(1).max())) > (ranks - 1) * longest
        )

    def traffic(self, ranks_per_machine: int = 8) -> Traffic:
        """Count the rows that the fetch sends.

        Args:
            ranks_per_machine: The number of consecutive ranks on each machine.

        Returns:
            The rows that the busiest rank sends, as `forward` and `backward`, and those that the busiest machine sends
            to others, as `forward_between` and `backward_between`.
        """
        ranks, length = len(self.sizes), sum(self.held_sizes)
        local_size = ranks_per_block(range(ranks), ranks_per_machine)
        pairs, between_machines = self._counts_between(1), self._counts_between(local_size)
        direct = Traffic(*(int(counts.sum(dim).max()) for counts in (pairs, between_machines) for dim in (1, 0)))
        if not self.takes_all_gather(local_size):
            return direct
        ring = (ranks - 1) * max(self.held_sizes)
        gathered = direct._replace(forward=ring, forward_between=ring if local_size < ranks else 0)
        if local_size in (1, ranks):
            return gathered
        fewest = min(sum(self.held_sizes[first : first + local_size]) for first in range(0, ranks, local_size))
        return gathered._replace(backward=length - min(self.held_sizes), backward_between=length - fewest)

    def _counts_between(self, local_size: int) -> Tensor:
        """Sum `counts` over blocks of `local_size` ranks, without the rows that stay in their block."""
        blocks = len(self.sizes) // local_size
        return self.counts.view(blocks, local_size, blocks, local_size).sum((1, 3)).fill_diagonal_(0)


def exclusive_cumsum(lengths: Tensor) -> Tensor:
    """Return where each run begins, if runs of these lengths are laid end to end."""
    return lengths.cumsum(0) - lengths


def expand_runs(starts: Tensor, lengths: Tensor) -> Tensor:
    """Return the row numbers of these runs, one run after the other."""
    shifts = (starts - exclusive_cumsum(lengths)).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), device="cpu"))


def _table(name: str, by_rank: Sequence[Runs]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rank, the start and the end of every run that is not empty."""
    tables = [torch.as_tensor(runs, device="cpu") for runs in by_rank]
    if any(table.numel() and (table.shape[1:] != (2,) or table.is_floating_point()) for table in tables):
        raise UserError(f"For each rank, {name} must list integer pairs (start, end).")
    start, end = torch.cat([table.long().reshape(-1, 2) for table in tables]).T
    if ((start < 0) | (end < start)).any():
        raise UserError(f"Every run in {name} needs 0 <= start <= end.")
    rank = torch.repeat_interleave(start.new_tensor([table.numel() // 2 for table in tables]))
    non_empty = start < end
    return rank[non_empty], start[non_empty], end[non_empty]


def _merged(rank: Tensor, start: Tensor, end: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort each rank's runs, and join those that overlap or touch."""
    if (end > length).any():
        raise UserError(f"A rank wants rows up to {int(end.max())}, but the ranks hold only {length}.")
    # Shifting each rank's runs to a range of their own lets one pass merge them all.
    shift = rank * (length + 1)
    start, order = (start + shift).sort()
    end, shift = (end + shift)[order].cummax(0).values, shift[order]
    starts_run = start > torch.cat([end.new_full((1,), -1), end])[:-1]
    return rank[order][starts_run], (start - shift)[starts_run], (end - shift)[starts_run.roll(-1)]
