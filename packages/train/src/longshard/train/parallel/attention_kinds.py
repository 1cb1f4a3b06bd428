"""The kinds of attention that a model can be evaluated with, whatever its stage."""

from enum import StrEnum

import torch
from torch import Tensor

from longshard.dtensor import to_device

from ..stages import Stage

_FIRST_KEYS = 4
"""A window also keeps a document's first keys. A model that was trained with dense attention fails without them."""


class Attention(StrEnum):
    """Which keys each query attends to."""

    DENSE = "dense"
    """All that it sees."""
    TOPK = "topk"
    """The top-k that its layer's indexer selects."""
    WINDOW = "window"
    """As many as top-k: the document's first four, and the most recent ones."""

    @property
    def stage(self) -> Stage:
        """The stage that attends like this, and has no indexer loss."""
        return Stage.BASE if self is Attention.DENSE else Stage.FROZEN


def outside_window(ranges: Tensor, size: int) -> Tensor:
    """Return the keys `[start, end)` that a window of `size` keys leaves out of each of the key ranges `[S, 2]`."""
    start, end = ranges.unbind(1)
    first = torch.minimum(start + min(_FIRST_KEYS, size // 2), end)
    return torch.stack([first, first + (end - start - size).clamp_min(0)], 1)


def window_indices(ranges: Tensor, size: int, device: torch.device) -> Tensor:
    """List a window's keys as an indexer would, int32 `[1, S, 1, size]`, for the key ranges `[S, 2]`."""
    bounds = to_device(torch.cat([ranges, outside_window(ranges, size)], 1).int(), device)
    start, end, gap_start, gap_end = bounds[None, :, None].chunk(4, -1)
    rows = start + torch.arange(size, dtype=torch.int32, device=device)
    rows = torch.where(rows < gap_start, rows, rows + (gap_end - gap_start))
    return rows.masked_fill_(rows >= end, -1)
