"""The kinds of attention that a model can be evaluated with, whatever its stage."""

from enum import StrEnum

import torch
from torch import Tensor
from typing_extensions import override

from longshard.dsa import IndexOperands, Selector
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
    """As many as top-k: the document's first four or its first block, and the most recent ones."""

    @property
    def stage(self) -> Stage:
        """The stage that attends like this, and has no indexer loss."""
        return Stage.BASE if self is Attention.DENSE else Stage.FROZEN


def outside_window(ranges: Tensor, size: int, block_size: int) -> Tensor:
    """Return the keys `[start, end)` that a window of `size` keys, in whole blocks, leaves out of ranges `[S, 2]`."""
    start, end = ranges.unbind(1)
    first_blocks = min(-(-_FIRST_KEYS // block_size), size // block_size // 2)
    first = torch.minimum(start + first_blocks * block_size, end)
    padded = end - start + (start - end) % block_size
    return torch.stack([first, first + (padded - size).clamp_min(0)], 1)


class WindowSelector(Selector):
    """Selects the keys of `Attention.WINDOW` in place of the model's own selector, whatever the indexer scores."""

    uses_indexer, is_trusted = False, True

    def __init__(self, replaced: Selector, device: torch.device) -> None:
        super().__init__(replaced.topk)
        self.block_size, self._device = replaced.block_size, device

    @override
    def select(self, index: IndexOperands | None, key_ranges: Tensor) -> Tensor:
        gap = outside_window(key_ranges, self.topk, self.block_size)
        bounds = to_device(torch.cat([key_ranges, gap], 1).int(), self._device)
        start, end, gap_start, gap_end = bounds[None, :, None].chunk(4, -1)
        rows = start + torch.arange(0, self.topk, self.block_size, dtype=torch.int32, device=self._device)
        rows = torch.where(rows < gap_start, rows, rows + (gap_end - gap_start))
        return rows.masked_fill_(rows >= end, -1)
