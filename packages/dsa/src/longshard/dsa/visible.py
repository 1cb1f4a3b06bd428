"""The keys that a rank's queries see: how they are fetched, and how they are numbered afterwards."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from longshard.collectives import FetchPlan, Pending, start_fetch, sum_fetched
from longshard.dtensor import SequenceLayout, UserError, to_device


class VisibleKeys:
    """What `context_parallel_attention` fetches for one layout. Get it from `visible_keys`."""

    plan: FetchPlan
    key_ranges: Tensor
    """int32 `[S, 2]`, on the host: the fetched rows `[start, end)` that each query sees."""

    def __init__(self, layout: SequenceLayout) -> None:
        self._mesh = layout.mesh
        self.plan = FetchPlan.visible(layout.assignment)
        self.key_ranges = self.plan.renumber(layout.mesh.get_local_rank(), layout.key_ranges)
        # A query's keys are fetched without gaps, so they all move by the same number of rows.
        self._shifts = (layout.key_ranges - self.key_ranges)[:, :1, None].contiguous()
        self._is_shifted = bool(self._shifts.any())
        self._length = layout.length

    def start(self, shards: Sequence[Tensor]) -> Pending:
        """Begin to fetch the visible rows of tensors `[B, S, ...]`."""
        return start_fetch(shards, self.plan, self._mesh, dim=1)

    def sum_to_shard(self, gradient: Tensor) -> Tensor:
        """From the gradient of the fetched rows to this rank's shard of its sum over the ranks."""
        return sum_fetched(gradient, self.plan, self._mesh, dim=1)

    def to_positions(self, indices: Tensor) -> Tensor:
        """Turn top-k indices `[B, S, 1, topk]` from fetched rows into positions in the whole sequence."""
        if not self._is_shifted:
            return indices
        return torch.where(indices < 0, indices, indices + self._shifts_for(indices))

    def to_rows(self, indices: Tensor) -> Tensor:
        """The reverse of `to_positions`. A key that its query does not see stays outside the query's range."""
        if not self._is_shifted:
            return indices
        rows = indices - self._shifts_for(indices)
        return torch.where(indices < 0, indices, rows.masked_fill_(rows < 0, self._length))

    def _shifts_for(self, indices: Tensor) -> Tensor:
        if indices.shape[1:-1] != self._shifts.shape[:2]:
            raise UserError(f"topk_indices must be [B, {len(self._shifts)}, 1, topk], not {list(indices.shape)}.")
        return to_device(self._shifts, indices.device)


_KNOWN: WeakKeyDictionary[SequenceLayout, VisibleKeys] = WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def visible_keys(layout: SequenceLayout) -> VisibleKeys:
    """Describe the keys that this rank fetches. They are planned on the host, once for all layers.

    Args:
        layout: Which tokens this rank holds.

    Returns:
        The fetch's plan, and the queries' key ranges in the fetched rows.
    """
    if layout not in _KNOWN:
        _KNOWN[layout] = VisibleKeys(layout)
    return _KNOWN[layout]
