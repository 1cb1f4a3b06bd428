"""Cut queries into tiles with the keys that they see, or keys into blocks with their queries, on the host."""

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
    moved = host if device.type == "cpu" else to_device(ranges, device)
    for first in range(0, len(ranges), queries):
        rows = slice(first, first + queries)
        starts, ends = host[rows].T.tolist()
        if seen := [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]:
            span = range(min(start for start, _ in seen), max(end for _, end in seen))
            yield RangeTile(rows, span, range(max(starts), min(ends)), moved[rows])


def longest_range(ranges: Tensor) -> int:
    """The most keys that a query sees."""
    return int(ranges.diff().max()) if len(ranges) else 0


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


TILE = 128
"""The tokens in a tile of `tile_ranges` and `tile_spans`."""


def whole_tiles(tokens: int) -> int:
    """Round up to a multiple of `TILE`."""
    return tokens + -tokens % TILE


def tile_ranges(ranges: Tensor) -> Tensor:
    """For each tile of queries, `[first, last)` of the keys that any of them sees, then of those that all see."""
    host = ranges.cpu().long()
    start, end = torch.cat([host, host[-1:].expand(-len(host) % TILE, 2)]).view(-1, TILE, 2).unbind(2)
    last = end.where(start < end, 0).amax(1)
    return torch.stack([start.where(start < end, last[:, None]).amin(1), last, start.amax(1), end.amin(1)], 1)


def tile_spans(ranges: Tensor, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """Find which tiles of queries meet which tiles of keys.

    Returns:
        A bool `[key tiles, query tiles]` of those that meet; then four numbers for each tile of queries, and for each
        tile of keys. They are the tokens `[first, last)` of the other side's tiles that it meets, and of a run of
        tiles in which every query sees every key.
    """
    first, last, common_first, common_last = tile_ranges(ranges).T
    low = torch.arange(0, keys, TILE, device="cpu")[:, None]
    meets, covers = (first < low + TILE) & (last > low), (common_first <= low) & (common_last >= low + TILE)
    return meets, _spans(meets.T, covers.T), _spans(meets, covers)


def _spans(meets: Tensor, covers: Tensor) -> Tensor:
    flags = torch.stack([meets, covers], 1).byte()
    first, last = flags.argmax(2), (flags.shape[2] - flags.flip(2).argmax(2)) * flags.amax(2)
    last[:, 1] *= covers.sum(1) == last[:, 1] - first[:, 1]  # not a run, if it has gaps
    return TILE * torch.stack([first, last], 2).flatten(1)
