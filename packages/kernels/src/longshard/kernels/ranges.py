"""Cut queries into tiles with the keys that they see, or keys into blocks with their queries, on the host."""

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


class KeyBlock(NamedTuple):
    keys: slice
    rows: slice
    """From the first to the last query that sees any of them."""
    ranges: Tensor
    """What those queries see of the block, counted from its first key. On the host."""


def key_blocks(ranges: Tensor, keys: int) -> Iterator[KeyBlock]:
    """Blocks of at most so many keys. Those that no query sees are left out."""
    host = ranges.cpu()
    for first in range(0, int(host.max()) if len(host) else 0, keys):
        inside = host.clamp(first, first + keys)
        if len(seeing := (inside[:, 0] < inside[:, 1]).nonzero()[:, 0]):
            rows, (start, stop) = slice(int(seeing[0]), int(seeing[-1]) + 1), map(int, inside[seeing].aminmax())
            yield KeyBlock(slice(start, stop), rows, inside[rows].clamp(start, stop) - start)
