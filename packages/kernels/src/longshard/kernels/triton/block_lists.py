"""Invert a selection of blocks: list, on the device, the queries that read each tile of keys.

A *tile* is a block, or a part of a large one, and a query has a *slot* for each of its tiles. An *entry* is one slot of
one query and key head. Sorting the entries by their tiles gives the lists. Nearly every query reads its document's
first block, so the lists are cut into *segments*, and a program takes one segment.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import SPARSE_SCRATCH
from .launching import blocks_of, padded
from .slots import device_ranges, query_chunks

SEGMENT_ROWS = 4096
"""The most rows, which are entries times the heads of a key head, in a segment."""
_LIST_VALUES = 32
"""An entry takes as much memory as so many half-precision values while it is sorted."""


class Piece(NamedTuple):
    """Some queries and key heads, which are worked through together."""

    rows: slice
    key_heads: slice
    all_key_heads: int
    keys: int
    tile: int
    """The number of keys in a tile."""
    seen: Tensor
    """int32 `[key heads, queries, slots]`: how many keys of its tile each entry sees, or 0 if it is unused."""
    tiles: Tensor
    """`[segments]`: each segment's tile, as `key head * T + first key`. Beyond the last it is `key heads * T`."""
    bounds: Tensor
    """int32 `[segments + 1]`: where each segment begins in `entries`."""
    entries: Tensor
    """int32: the entries' places in `seen`, sorted by tile and then by query."""
    counts: Tensor
    """`seen` in the order of `entries`."""

    def shape_of(self, tensor: Tensor) -> dict[str, int]:
        """Return the kernels' constants for the heads of a tensor `[S, N, ...]`."""
        return {"N": tensor.shape[1], "GROUP": tensor.shape[1] // self.all_key_heads}

    def views(self, **tensors: Tensor | None) -> dict[str, Tensor | None]:
        """Return this piece's queries and heads of tensors `[S, N, ...]`."""
        return {
            name: None if tensor is None else tensor.unflatten(1, (self.all_key_heads, -1))[self.rows, self.key_heads]
            for name, tensor in tensors.items()
        }

    def key_views(self, **tensors: Tensor) -> dict[str, Tensor | None]:
        """Return this piece's heads of tensors `[T, G, ...]`. A single head serves every piece."""
        return {name: tensor[:, self.key_heads] if tensor.shape[1] > 1 else tensor for name, tensor in tensors.items()}

    def lists(self) -> dict[str, object]:
        """Return the arguments of a kernel that has a program for each segment."""
        tensors = {"tiles": self.tiles, "bounds": self.bounds, "entries": self.entries, "counts": self.counts}
        key_heads, queries, slots = self.seen.shape
        return tensors | {"key_heads": key_heads, "queries": queries, "keys": self.keys, "SLOTS": slots}

    def key_rows(self, *, by_head: bool) -> Tensor:
        """Return `[segments, tile]`: each key's row, or with `by_head` its `key head * T + row`, and -1 for no key."""
        tiles = self.tiles[:, None]
        members = torch.arange(self.tile, dtype=tiles.dtype, device=tiles.device)
        rows = tiles % self.keys + members
        is_missing = (rows >= self.keys) | (tiles == len(self.seen) * self.keys)
        return (tiles + members if by_head else rows).masked_fill_(is_missing, -1)


class BlockSelection(NamedTuple):
    """A selection of blocks, and the size of the tiles in which the kernels read it."""

    indices: Tensor
    """`[S, G, K]`."""
    ranges: Tensor
    """`[S, 2]`, on the host."""
    block_size: int
    keys: int
    tile: int

    @classmethod
    def of(cls, indices: Tensor, ranges: Tensor, block_size: int, keys: int, *, width: int) -> "BlockSelection":
        """Choose a tile whose gradient fits a program's registers, if each key has `width` values of it."""
        tile = min(padded(block_size), 128, 2**15 // padded(width))
        return cls(indices, ranges.cpu(), within_keys(block_size, keys), keys, tile)

    def pieces(self, group: int, *, per_entry: int, per_key: int = 0) -> Iterator[Piece]:
        """Yield pieces whose buffers hold about `SPARSE_SCRATCH` half-precision values each.

        A key head has `group` heads. One buffer has `per_entry` values for each entry, and another `per_key` for each
        key of each segment. A piece takes many queries rather than many key heads, so that more share each tile.
        """
        queries, key_heads, blocks = self.indices.shape
        slots, length = blocks * blocks_of(self.block_size, self.tile), max(1, SEGMENT_ROWS // group)
        per_entry = max(per_entry, _LIST_VALUES, key_heads * group)  # the last keeps a piece's rows within 32 bits
        ends = device_ranges(self.ranges[:, 1], self.indices.device)
        # A long document needs a segment for each of its tiles, however few queries a piece has.
        most_segments = max(1, max(SPARSE_SCRATCH, 2 * self.keys * per_key) // max(1, self.tile * per_key))
        waiting = list(query_chunks(queries, slots * per_entry, SPARSE_SCRATCH))
        while waiting:
            start, stop, _ = (rows := waiting.pop(0)).indices(queries)
            entries = (stop - start) * slots
            segments = min(entries, self._count_tiles(rows) + blocks_of(entries, length))
            # Very many short documents have too many segments, and very many slots too many entries.
            if stop - start > 1 and ((per_key and segments > most_segments) or entries * per_entry > SPARSE_SCRATCH):
                waiting[:0] = [slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)]
                continue
            step = SPARSE_SCRATCH // (entries * per_entry)
            step = max(1, min(step, most_segments // max(1, segments)) if per_key else step)
            for first in range(0, key_heads, step):
                heads = slice(first, min(first + step, key_heads))
                firsts, seen = self._entries(self.indices[rows, heads], ends[rows])
                lists = self._lists(firsts, seen, length, segments * len(seen))
                yield Piece(rows, heads, key_heads, self.keys, self.tile, seen, *lists)

    def _count_tiles(self, rows: slice) -> int:
        """Count the tiles that these queries could select. This spares the host a wait for the true number."""
        start, end = self.ranges[rows].long().unbind(1)
        starts, document = start.unique(return_inverse=True)
        longest = torch.zeros_like(starts).scatter_reduce_(0, document, end - start, "amax")
        return int((-(-longest // self.block_size)).sum()) * blocks_of(self.block_size, self.tile)

    def _entries(self, indices: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return each entry's first key and its number of visible keys, both as `[key heads, queries, slots]`."""
        blocks = indices.transpose(0, 1).int()[..., None]
        offsets = torch.arange(0, self.block_size, self.tile, dtype=torch.int32, device=indices.device)
        visible = (ends[:, None, None] - blocks).clamp_max_(self.block_size).masked_fill_(blocks < 0, 0)
        return (blocks + offsets).flatten(2), (visible - offsets).clamp_(0, self.tile).flatten(2).contiguous()

    def _lists(self, firsts: Tensor, seen: Tensor, length: int, segments: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sort the entries, and begin a segment at each new tile, and after every `length` entries."""
        unused, device = len(seen) * self.keys, seen.device
        offsets = torch.arange(0, unused, self.keys, dtype=torch.int32 if unused < 2**31 else None, device=device)
        tiles, order = (firsts + offsets[:, None, None]).masked_fill_(seen == 0, unused).flatten().sort(stable=True)
        begins = tiles != tiles.roll(1)
        begins[::length].fill_(True)
        numbers = torch.arange(1, segments + 2, dtype=torch.int32, device=device)
        bounds = torch.searchsorted(begins.cumsum(0, dtype=torch.int32), numbers, out_int32=True)
        own = tiles[bounds[:-1].clamp_max(len(tiles) - 1)].masked_fill_(bounds[:-1] == len(tiles), unused)
        return own, bounds, order.int(), seen.flatten()[order]


def within_keys(block_size: int, keys: int) -> int:
    """Shrink a very large block that holds all keys anyway. Usual sizes stay, since each size compiles on its own."""
    return min(block_size, max(padded(keys), 1024))
