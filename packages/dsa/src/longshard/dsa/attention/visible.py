"""The keys that a rank's queries see: how they are fetched, and how they are numbered afterwards."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.collectives import FetchPlan, Pending, start_fetch, sum_fetched
from longshard.dtensor import SequenceLayout, UserError, to_device

from .patterns import KeyPattern, Pattern, Pools, window_ranges
from .pooling import Pooling
from .windowed import ENTRIES, WINDOW, ZERO_ROW


class PendingKeys(Protocol):
    """A fetch of keys that has been started."""

    def wait(self) -> Sequence[Tensor]:
        """Wait for the keys, and return them. Later calls return the same tensors."""


class SeenKeys(NamedTuple):
    """The part of the fetched keys that some of a rank's queries see."""

    runs: tuple[slice, ...] | None
    """Slices of the fetched rows, or `None` for all. The first holds the rows that an indexer selects from."""
    ranges: Tensor
    """The queries' key ranges, if the runs are laid end to end."""


class Fetch(NamedTuple):
    """The two fetches of one call of a layer, once they have been started."""

    keys: PendingKeys
    index_key: PendingKeys | None
    own_keys: Sequence[Tensor] = ()
    """This rank's rows of what `keys` fetches."""
    own_index_key: Tensor | None = None
    visible: "VisibleKeys | None" = None
    """Can repeat the fetches, if they go between ranks."""
    pool_size: int = 1
    """How many of the fetched keys there are for each row of the index key."""


Indexing = Callable[[], AbstractContextManager[object]] | None
"""Makes the context in which to compute the indexer's key, or is `None` if nothing needs that key."""


class KeySource(Protocol):
    """Where a layer's keys come from: `VisibleKeys` in training, and a cache in generation."""

    @property
    def key_ranges(self) -> Tensor:
        """The fetched rows `[start, end)` that each query sees. It is read after `fetch`."""

    def fetch(self, steps: Any, indexing: Indexing) -> Fetch:
        """Run the key-side steps of this rank's tokens, and start to fetch all keys that its queries see."""

    def seen_by(self, queries: slice) -> SeenKeys:
        """Find the part of the fetched keys that one chunk of the queries sees."""


def _seen(ranges: Tensor, first_row: int = 0) -> tuple[slice, Tensor]:
    """Return the rows that `ranges` span, and the ranges renumbered so that those rows begin at `first_row`."""
    start, stop = map(int, ranges.aminmax())
    return slice(start, stop), ranges + (first_row - start)


class VisibleKeys:
    """Describes the keys that `context_parallel_attention` fetches for one layout. Get it from `visible_keys`.

    Args:
        layout: Which tokens this rank holds.
        plan: The plan that fetches the keys.
        ranges: int32 `[S, 2]`: the keys `[start, end)` of the whole sequence that each query sees.
    """

    plan: FetchPlan
    """The plan that fetches the keys that an indexer selects from."""
    key_ranges: Tensor
    """int32 `[S, 2]`, on the host: the fetched rows `[start, end)` that each query sees."""

    def __init__(self, layout: SequenceLayout, plan: FetchPlan, ranges: Tensor) -> None:
        self._mesh = layout.mesh
        self.plan = plan
        self.key_ranges = plan.renumber(layout.mesh.get_local_rank(), ranges)
        # A query's keys are fetched without gaps, so they all move by the same number of rows.
        self._shifts = (ranges - self.key_ranges)[:, :1, None].contiguous()
        self._is_shifted = bool(self._shifts.any())
        self._length = layout.length

    def fetch(self, steps: Any, indexing: Indexing) -> Fetch:
        """Run a layer's key-side steps, and start to fetch their results.

        Args:
            steps: The layer's `AttentionSteps`.
            indexing: Makes the context in which to compute the indexer's key. With `None`, that key is left out.

        Returns:
            The fetches, whose `keys` and `index_key` can be awaited.
        """
        own_index_key = index_key = None
        if indexing is not None:
            with indexing():
                index_key = self.start([own_index_key := steps.index_key()])
        own_keys = steps.keys()
        return Fetch(self.start_keys(own_keys), index_key, own_keys, own_index_key, self)

    def start(self, shards: Sequence[Tensor]) -> Pending:
        """Start to fetch the visible rows of some tensors.

        Args:
            shards: This rank's rows, each `[B, S, ...]`.

        Returns:
            A `Pending`, whose `wait()` returns tensors `[B, T, ...]`.
        """
        return start_fetch(shards, self.plan, self._mesh, dim=1)

    def start_keys(self, shards: Sequence[Tensor]) -> PendingKeys:
        """Start to fetch what attention reads.

        Args:
            shards: The result of `AttentionSteps.keys`.

        Returns:
            An object whose `wait()` returns the `keys` that `Queries` take.
        """
        return self.start(shards)

    def seen_by(self, queries: slice) -> SeenKeys:
        """Find the part of the fetched keys that some of this rank's queries see.

        Args:
            queries: A non-empty slice of this rank's queries.

        Returns:
            `runs`, which are slices of the fetched rows, and the queries' `ranges` if those runs are concatenated.
        """
        run, ranges = _seen(self.key_ranges[queries])
        return SeenKeys((run,), ranges)

    def sum_to_shard(self, gradient: Tensor) -> Tensor:
        """Sum a gradient of the fetched rows over the ranks. Every rank must make this call.

        Args:
            gradient: `[B, T, ...]`.

        Returns:
            The sum for this rank's own rows, `[B, S, ...]`.
        """
        return sum_fetched(gradient, self.plan, self._mesh, dim=1)

    def to_positions(self, indices: Tensor) -> Tensor:
        """Convert top-k indices from rows of the fetched keys to positions in the whole sequence.

        Args:
            indices: int32 `[B, S, 1, topk]`. Negative values stay as they are.

        Returns:
            The positions, in the same shape.
        """
        if not self._is_shifted:
            return indices
        return torch.where(indices < 0, indices, indices + self._shifts_for(indices))

    def to_rows(self, indices: Tensor) -> Tensor:
        """Convert top-k indices from positions in the whole sequence to rows of the fetched keys.

        Args:
            indices: int32 `[B, S, 1, topk]`. Negative values stay as they are.

        Returns:
            The rows, in the same shape. A key that its query does not see stays outside the query's range.
        """
        if not self._is_shifted:
            return indices
        rows = indices - self._shifts_for(indices)
        return torch.where(indices < 0, indices, rows.masked_fill_(rows < 0, self._length))

    def _shifts_for(self, indices: Tensor) -> Tensor:
        if indices.ndim != 4 or indices.shape[1] != len(self._shifts):
            raise UserError(f"topk_indices must be [B, {len(self._shifts)}, 1, topk], not {list(indices.shape)}.")
        return to_device(self._shifts, indices.device)


class WindowedKeys(VisibleKeys):
    """The keys of a layer with a `KeyPattern`: the table and the five columns of ranges that `WindowedQueries` take.

    The table begins with the entries, so an entry has the same row in it as in the index key.
    """

    def __init__(self, layout: SequenceLayout, pattern: KeyPattern) -> None:
        rank = layout.mesh.get_local_rank()
        self._pooling = Pooling(layout, pattern)
        self.pattern, self.plans = pattern, self._pooling.plans
        super().__init__(layout, self.plans.entries, self.plans.entry_ranges(rank))
        zero_row = self.plan.sizes[rank]
        window = self.plans.window.renumber(rank, self.plans.window_ranges(rank)) + zero_row + 1
        self.key_ranges = torch.cat([self.key_ranges, window, window.new_full((len(window), 1), zero_row)], 1)

    def fetch(self, steps: Any, indexing: Indexing) -> Fetch:
        """Fetch the halos, pool this rank's entries, and start to fetch the table and the indexer's keys."""
        if not (self.pattern.rate and hasattr(steps, "pool")):
            return super().fetch(steps, indexing)
        own_index_key = index_key = None
        if indexing is not None:
            with indexing():
                pooled_index_key = self._pooling.start(steps.index_key(), steps.pool_index)
        # These steps overlap with the fetch of the indexer's halo.
        pooled_entries, window = self._pooling.start(steps.entry_rows(), steps.pool), steps.keys()
        if indexing is not None:
            with indexing():
                index_key = self.start([own_index_key := pooled_index_key()])
        own_keys = [*window, pooled_entries()]
        return Fetch(self.start_keys(own_keys), index_key, own_keys, own_index_key, self)

    def start_keys(self, shards: Sequence[Tensor]) -> PendingKeys:
        """Start to fetch the table, from this rank's shard of the window's key and from its entries, if any."""
        if len(shards) != 1 + bool(self.pattern.rate):
            raise UserError(
                f"For {self.pattern}, keys() returns one tensor, and a layer with entries has CompressorSteps."
            )
        window = start_fetch(shards[:1], self.plans.window, self._mesh, dim=1)
        return _PendingTable(window, self.start(shards[1:]) if self.pattern.rate else None)

    def seen_by(self, queries: slice) -> SeenKeys:
        """Find the rows that these queries see. Concatenated, the runs form a smaller table of the same structure."""
        ranges = self.key_ranges[queries]
        entries, entry_ranges = _seen(ranges[:, ENTRIES])
        count, zero_row = entries.stop - entries.start, int(ranges[0, ZERO_ROW])
        window, window_ranges = _seen(ranges[:, WINDOW], count + 1)
        ranges = torch.cat([entry_ranges, window_ranges, torch.full_like(ranges[:, ZERO_ROW], count)], 1)
        return SeenKeys((entries, slice(zero_row, zero_row + 1), window), ranges)


class _PendingTable:
    """A table from two fetches. They are separate, because only that of the entries should become an all-gather."""

    def __init__(self, window: Pending, entries: Pending | None) -> None:
        self._window, self._entries = window, entries
        self._tables: dict[bool, Tensor] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait(self) -> Sequence[Tensor]:
        if (has_graph := torch.is_grad_enabled()) not in self._tables:
            (window,), entries = self._window.wait(), self._entries.wait() if self._entries else ()
            self._tables[has_graph] = torch.cat(
                [*entries, window.new_zeros(len(window), 1, *window.shape[2:]), window], 1
            )
        return [self._tables[has_graph]]


class PooledKeys(VisibleKeys):
    """The keys of a layer with `Pools`: attention gets every visible token, and the indexer one key for each pool.

    The pool that begins at the fetched token `t` has the row `t // size` of the index key. The other rows are zeros.
    """

    def __init__(self, layout: SequenceLayout, pools: Pools) -> None:
        super().__init__(layout, FetchPlan.visible(layout.assignment), layout.key_ranges)
        self._pooling, self._size = Pooling(layout, KeyPattern(1, pools.size)), pools.size
        rank, plans = layout.mesh.get_local_rank(), self._pooling.plans
        last_tokens = plans.last_tokens[plans.entries.rows(rank)]
        with torch.inference_mode(False):  # a later call with this layout may save them for backward
            self._rows = self.plan.renumber(rank, last_tokens + 1 - pools.size).long() // pools.size
        self._count = self.plan.sizes[rank] // pools.size

    def fetch(self, steps: Any, indexing: Indexing) -> Fetch:
        """Pool this rank's index keys, and start to fetch them and the tokens' keys."""
        if indexing is None:
            return super().fetch(steps, None)
        with indexing():
            pooled = self._pooling.start(steps.index_key(), steps.pool_index)
        own_keys = steps.keys()  # this overlaps with the fetch of the halo
        with indexing():
            pending = start_fetch([own_index_key := pooled()], self._pooling.plans.entries, self._mesh, dim=1)
        index_key = _PendingPools(pending, self._rows, self._count)
        return Fetch(self.start_keys(own_keys), index_key, own_keys, own_index_key, self, self._size)

    def seen_by(self, queries: slice) -> SeenKeys:
        """Find the rows that these queries see. They begin at a multiple of the size, so that pools keep their rows."""
        start, stop = map(int, self.key_ranges[queries].aminmax())
        start -= start % self._size
        return SeenKeys((slice(start, stop),), self.key_ranges[queries] - start)

    def sum_to_shard(self, gradient: Tensor) -> Tensor:
        """Sum the gradient of the index key over the ranks, and return that of this rank's own pools."""
        fetched = gradient.index_select(1, to_device(self._rows, gradient.device))
        return sum_fetched(fetched, self._pooling.plans.entries, self._mesh, dim=1)


class _PendingPools:
    def __init__(self, pools: Pending, rows: Tensor, count: int) -> None:
        self._pools, self._rows, self._count = pools, rows, count
        self._keys: dict[bool, Tensor] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait(self) -> Sequence[Tensor]:
        if (has_graph := torch.is_grad_enabled()) not in self._keys:
            (pools,) = self._pools.wait()
            zeros = pools.new_zeros(len(pools), self._count, *pools.shape[2:])
            self._keys[has_graph] = zeros.index_copy_(1, to_device(self._rows, pools.device), pools)
        return [self._keys[has_graph]]


_VISIBLE_KEYS: WeakKeyDictionary[SequenceLayout, dict[object, VisibleKeys]] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def visible_keys(layout: SequenceLayout, pattern: Pattern = None) -> VisibleKeys:
    """Describe the keys that this rank fetches. They are planned on the host, once for all layers.

    Args:
        layout: Which tokens this rank holds.
        pattern: The layer's `SlidingWindow`, `KeyPattern` or `Pools`, if it has one.

    Returns:
        The fetch's plan, and the queries' key ranges in the fetched rows.
    """
    cache = _VISIBLE_KEYS.setdefault(layout, {})
    if pattern not in cache:
        assignment, rank = layout.assignment, layout.mesh.get_local_rank()
        if isinstance(pattern, KeyPattern):
            cache[pattern] = WindowedKeys(layout, pattern)
        elif isinstance(pattern, Pools):
            cache[pattern] = PooledKeys(layout, pattern)
        elif pattern is None:
            cache[pattern] = VisibleKeys(layout, FetchPlan.visible(assignment), layout.key_ranges)
        else:
            plan = FetchPlan.visible(assignment, pattern.window)
            cache[pattern] = VisibleKeys(layout, plan, window_ranges(assignment, rank, pattern.window))
    return cache[pattern]
