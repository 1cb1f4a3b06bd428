"""Plan tiles on the host: tiles of queries with the keys that they see, or blocks of keys with their queries."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor from the host without waiting for the device, as a copy from pageable memory may."""
    if tensor.is_cpu and device.type not in ("cpu", "meta") and not torch.compiler.is_compiling():
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class RangeTile(NamedTuple):
    """Consecutive queries, and the keys that they see."""

    rows: slice
    span: range
    """The keys that any of its queries sees."""
    common: range
    """The keys that all of them see."""
    ranges: Tensor
    """Its rows of the ranges, on the device."""


def range_tiles(ranges: Tensor, queries: int, device: torch.device) -> Iterator[RangeTile]:
    """Yield tiles of `queries` queries each. Tiles that see no key are left out."""
    host = ranges.cpu()
    moved = host if device.type == "cpu" else to_device(ranges, device)
    for first in range(0, len(ranges), queries):
        rows = slice(first, first + queries)
        starts, ends = host[rows].T.tolist()
        if seen := [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]:
            span = range(min(start for start, _ in seen), max(end for _, end in seen))
            yield RangeTile(rows, span, range(max(starts), min(ends)), moved[rows])


def longest_range(ranges: Tensor) -> int:
    """Return the largest number of keys that a query sees."""
    return int(ranges.diff().max()) if len(ranges) else 0


class KeyBlock(NamedTuple):
    """Consecutive keys, and the queries that see them."""

    keys: slice
    rows: slice
    """The queries from the first to the last that sees any of these keys."""
    ranges: Tensor
    """Those queries' ranges within the block, counted from its first key. They are on the host."""


def key_blocks(ranges: Tensor, keys: int) -> Iterator[KeyBlock]:
    """Yield blocks of at most `keys` keys. Blocks that no query sees are left out."""
    host = ranges.cpu()
    for first in range(0, int(host.max()) if len(host) else 0, keys):
        inside = host.clamp(first, first + keys)
        if len(seeing := (inside[:, 0] < inside[:, 1]).nonzero()[:, 0]):
            rows, (start, stop) = slice(int(seeing[0]), int(seeing[-1]) + 1), map(int, inside[seeing].aminmax())
            yield KeyBlock(slice(start, stop), rows, inside[rows].clamp(start, stop) - start)


TILE = 128
"""The tokens in a tile of `tile_ranges` and `tile_spans`."""


def whole_tiles(tokens: int) -> int:
    """Round up to a multiple of `TILE`."""
    return tokens + -tokens % TILE


def tile_ranges(ranges: Tensor) -> Tensor:
    """Return `[tiles, 4]`: the keys `[first, last)` that any query of a tile sees, then those that all of them see."""
    host = ranges.cpu().long()
    start, end = torch.cat([host, host[-1:].expand(-len(host) % TILE, 2)]).view(-1, TILE, 2).unbind(2)
    last = end.where(start < end, 0).amax(1)
    return torch.stack([start.where(start < end, last[:, None]).amin(1), last, start.amax(1), end.amin(1)], 1)


def tile_spans(ranges: Tensor, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find which tiles of queries overlap which tiles of keys.

    Returns:
        A bool `[key tiles, query tiles]` of the overlaps, then spans `[query tiles, 4]` and `[key tiles, 4]`. A tile's
        first two numbers are the tokens `[first, last)` of the other side's tiles that it overlaps. The last two bound
        a run of those tiles that needs no mask.
    """
    first, last, common_first, common_last = tile_ranges(ranges).T
    low = torch.arange(0, keys, TILE, device="cpu")[:, None]
    overlaps, covers = (first < low + TILE) & (last > low), (common_first <= low) & (common_last >= low + TILE)
    return overlaps, _spans(overlaps.T, covers.T), _spans(overlaps, covers)


def _spans(overlaps: Tensor, covers: Tensor) -> Tensor:
    flags = torch.stack([overlaps, covers], 1).byte()
    first, last = flags.argmax(2), (flags.shape[2] - flags.flip(2).argmax(2)) * flags.amax(2)
    last[:, 1] *= covers.sum(1) == last[:, 1] - first[:, 1]  # not a run, if it has gaps
    return TILE * torch.stack([first, last], 2).flatten(1)
