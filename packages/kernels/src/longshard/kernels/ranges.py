"""Cut queries into tiles, each with the span of keys that it sees. This is planned on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class RangeTile(NamedTuple):
    rows: slice
    span: range
    """The keys that any of its queries sees."""
    common: range
    """The keys that all of them see."""
    ranges: Tensor
    """Its rows of the ranges, on the device."""


def range_tiles(ranges: Tensor, queries: int, device: torch.device) -> Iterator[RangeTile]:
    """Tiles of so many queries. Those that see nothing are left out."""
    host = ranges.cpu()
    moved = host if device.type == "cpu" else ranges.to(device, non_blocking=True)
    for first in range(0, len(ranges), queries):
        rows = slice(first, first + queries)
        starts, ends = host[rows].T.tolist()
        if seen := [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]:
            span = range(min(start for start, _ in seen), max(end for _, end in seen))
            yield RangeTile(rows, span, range(max(starts), min(ends)), moved[rows])
